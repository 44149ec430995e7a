"""Which op made each bad value."""

from .ledger import Mark, Trail
from .rules import Blame

__all__ = ["Blame", "Mark", "Trail"]
