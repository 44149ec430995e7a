"""For training torch models in float16. Importing this imports torch."""

from .frameworks.torch.grad_scaler import GradScaler
from .frameworks.torch.master_weights import MasterWeights

__all__ = ["GradScaler", "MasterWeights"]
