"""SciPy's sparse arrays and matrices."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from ...base.errors import UnreadableError
from ...devices.formats import Format
from ...devices.protocol import Buffer
from ...tensors.adapter import Adapter, Destination
from ...tensors.views import View, sparse

_ONE_ARRAY = ("coo", "csr", "csc", "bsr")
"""Their ``data`` holds the stored values and no padding, in the order that ``tocoo`` keeps."""


class SparseAdapter(Adapter):
    has_rows = False

    def owns(self, cls: type) -> bool:
        bases = (getattr(scipy.sparse, name, ()) for name in ("sparray", "spmatrix"))
        return issubclass(cls, tuple(bases))

    def view(self, tensor: Any) -> View:
        tensor = _in_one_array(tensor)
        values = Buffer.from_array(_stored(tensor).reshape(-1))
        entries = functools.cache(lambda: tensor.tocoo(copy=False))

        def indices(at: NDArray[np.intp]) -> list[NDArray[Any]]:
            coo = entries()
            return [axis[at] for axis in getattr(coo, "coords", None) or (coo.row, coo.col)]

        return sparse(values, tensor.shape, lambda: values, indices)

    def sources(self, tensor: Any) -> Sequence[Buffer]:
        return [Buffer.from_array(_stored(_in_one_array(tensor)))]

    def overwrite(self, tensor: Any) -> Destination:
        if tensor.format not in _ONE_ARRAY:
            raise UnreadableError(
                f"the {tensor.format} format cannot be written in place; use unscale, or tocsr()"
            )
        return Destination(self.sources(tensor), lambda: tensor)

    def allocate(self, tensor: Any, fmt: Format) -> Destination:
        # `astype` would add up duplicate entries, and so change their number.
        result = _in_one_array(tensor).copy()
        result.data = np.empty(result.data.shape, fmt.dtype)
        return Destination(self.sources(result), lambda: result.asformat(tensor.format))

    def is_sparse(self, tensor: Any) -> bool:
        return True


def _in_one_array(tensor: Any) -> Any:
    return tensor if tensor.format in _ONE_ARRAY else tensor.tocoo()


def _stored(tensor: Any) -> Any:
    """A compressed format may have room for more entries than it has."""
    return tensor.data if tensor.format == "coo" else tensor.data[: tensor.indptr[-1]]


ADAPTER = SparseAdapter()
