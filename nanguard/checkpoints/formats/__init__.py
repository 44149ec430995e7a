"""One reader for each file format, and the table of them."""
