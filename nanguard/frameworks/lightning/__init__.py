"""Lightning: the private names that its callback relies on."""
