"""For training torch models in float16. Importing this imports torch."""

from .grad_scaler import GradScaler
from .master_weights import MasterWeights

__all__ = ["GradScaler", "MasterWeights"]
