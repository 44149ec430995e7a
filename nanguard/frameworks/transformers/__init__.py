"""transformers: its adapter, and the private names that nanguard relies on."""
