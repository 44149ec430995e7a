"""What a guard records of a failed step, in memory and on disk."""
