"""From any object to named tensors, and from those to figures."""
