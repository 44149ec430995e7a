"""What every other part may use. It knows nothing of tensors."""
