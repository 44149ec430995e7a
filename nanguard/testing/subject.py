"""The backend under test, driven through the frontend as a user's call would be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import SkipTest

import numpy as np
from numpy.typing import NDArray

from .. import checks
from ..devices import dispatch
from ..devices.formats import FORMATS
from ..devices.protocol import Backend, Buffer, defines
from ..scaling import unscale, unscale_
from ..tensors import nest
from ..tensors.measure import any_nonfinite, measure
from .expected import as_float64, assert_same_values, assert_stats, require, unscaled


class Subject(NamedTuple):
    backend: Backend
    put: Callable[[NDArray[Any]], Any]

    def dtypes(self, names: Iterable[str]) -> Iterator[np.dtype[Any]]:
        """Those that the device has arrays of. It must have float32."""
        any_found = False
        for name in names:
            try:
                supported = (
                    self.buffer(self.put(np.ones(1, FORMATS[name].dtype))).format.name == name
                )
            except Exception:
                if name == "float32":
                    raise
                continue
            require(supported or name != "float32", "a float32 array was made into another type")
            if supported:
                any_found = True
                yield FORMATS[name].dtype
        if not any_found:
            raise SkipTest("the device has no arrays of these types")

    def buffer(self, array: Any) -> Buffer:
        view = nest.single(array).view()
        if not isinstance(view, Buffer) or view.device.partition(":")[0] != self.backend.device:
            raise AssertionError(f"a {type(array).__name__} does not reach this backend")
        return view

    def get(self, array: Any) -> NDArray[Any]:
        if isinstance(array, np.ndarray):
            return array
        return dispatch.on_host(self.buffer(array)).as_array()

    def can_write(self) -> bool:
        own = defines(self.backend, "from_host") or defines(self.backend, "unscale")
        return own or self.backend.device == "cpu"

    def check_reading(self, array: Any, values: NDArray[Any], what: str) -> None:
        """``array`` is on the device, and holds ``values``."""
        finite = bool(np.isfinite(as_float64(values)).all())
        # The first may take a shortcut round the backend's find_nonfinite.
        for verdict in checks.all_finite(array), not any_nonfinite([self.buffer(array)]):
            name = values.dtype.name
            require(verdict == finite, f"all_finite is {verdict} for {name} with {what}")
        try:
            ((stats, tally, _),) = measure([self.buffer(array)])
            assert_stats(stats, values)
            negative = int(np.isneginf(as_float64(values)).sum())
            require(tally.neg_inf == negative, f"neg_inf is {tally.neg_inf}, not {negative}")
        except AssertionError as failure:
            raise AssertionError(f"{failure}, with {what}") from None

    def check_unscaling(self, array: Any, values: NDArray[Any], scale: float, what: str) -> None:
        """Into float32, into a new array and last in place, as far as the array allows."""
        if not self.can_write():
            return
        ways = ["float32", None, *(["in place"] if self.buffer(array).writable else [])]
        for way in ways:
            expected = unscaled(values, scale, np.float32 if way == "float32" else None)
            if way == "in place":
                result, found = array, unscale_(array, scale)
            else:
                result, found = unscale(array, scale, dtype=way)
            try:
                overflowed = not np.isfinite(expected.astype(np.complex128)).all()
                require(bool(found) == overflowed, f"found_inf of {values.dtype.name} is {found}")
                assert_same_values(self.get(result), expected)
            except AssertionError as failure:
                how = f"by {scale} ({way or 'to a new array'})"
                raise AssertionError(f"{failure}, unscaling {how} with {what}") from None

    def check(self, values: NDArray[Any], what: str, scale: float = 3.0) -> None:
        array = self.put(values)
        self.check_reading(array, values, what)
        self.check_unscaling(array, values, scale, what)
