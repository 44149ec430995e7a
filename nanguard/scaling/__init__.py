"""Mixed-precision gradients."""

from .loss_scaler import LossScaler
from .unscaling import unscale, unscale_

__all__ = ["LossScaler", "unscale", "unscale_"]
