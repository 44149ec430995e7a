"""Which op made each bad value."""
