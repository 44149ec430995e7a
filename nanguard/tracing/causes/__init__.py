"""Why an op made a bad value."""
