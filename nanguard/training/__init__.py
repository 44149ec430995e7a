"""What happens in a training step, and what a step changes."""
