"""The key and value caches in the outputs of Hugging Face models."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable
from typing import Any

from ...base.errors import UnreadableError
from ...devices.formats import Format
from ...tensors import objects
from ...tensors.adapter import Adapter, Attributes, Destination, Kind, Member
from ...tensors.views import View


class TransformersAdapter(Adapter):
    def owns(self, cls: type) -> bool:
        return any(map(_is_cache, cls.__mro__))

    def members(self, obj: Any) -> Iterable[Member]:
        holders = (sys.modules["torch"].Tensor, list, tuple, dict)
        return [
            Member(name, value)
            for name, value in vars(obj).items()
            if isinstance(value, holders) or self.owns(type(value))
        ]

    def kind(self, cls: type) -> Kind:
        return Kind.OBJECT

    def attributes(self, obj: Any) -> Attributes:
        return Attributes(objects.attributes(obj))

    def view(self, tensor: Any) -> View:
        raise UnreadableError("it is a cache, not a tensor")

    def allocate(self, tensor: Any, fmt: Format) -> Destination:
        raise UnreadableError("it is a cache, not a tensor")


def _is_cache(cls: type) -> bool:
    """Some models, such as Mamba, define one that has no base class."""
    is_a_models = cls.__module__.startswith(("transformers.models.", "transformers_modules."))
    if is_a_models and not dataclasses.is_dataclass(cls):
        return cls.__name__.endswith("Cache")
    return cls.__module__ == "transformers.cache_utils"


ADAPTER = TransformersAdapter()
