"""Whole training runs, each built afresh from a seed. Their labels are model-labelled."""

from . import blowing_up, healthy
from .parts import DIVERGING, ROUGH, play

__all__ = ["DIVERGING", "ROUGH", "blowing_up", "healthy", "play"]
