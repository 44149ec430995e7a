"""What skipping means for a step that returns its new state, as JAX and NumPy steps do."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from .. import nest


def unchanged(result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result, with each part that is shaped like an argument replaced by that argument."""
    left = [(outline, each) for each in (*args, *kwargs.values()) if (outline := _outline(each))]

    def old(part: Any) -> Any:
        outline = _outline(part)
        for place, (other, argument) in enumerate(left):
            if other == outline:
                del left[place]
                return argument
        if isinstance(part, (tuple, list, dict)) and part is result:
            return nest.with_children(part, old)
        return part

    return old(result)


def _outline(value: Any) -> Hashable:
    """``None`` for a bare scalar: a loss looks just like a learning rate."""
    leaves = [x for x in nest.walk([value], enter_iterators=False) if x.adapter is not None]
    outline = tuple((x.name, tuple(getattr(x.value, "shape", ()))) for x in leaves)
    return outline if outline and outline != (("0", ()),) else None
