"""Reports and findings as text, HTML and pictures."""
