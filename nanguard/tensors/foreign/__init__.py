"""Arrays of libraries that have no adapter."""
