"""Mixed-precision gradients."""

from .unscaling import unscale, unscale_

__all__ = ["unscale", "unscale_"]
