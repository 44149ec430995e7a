"""torch's own operators as a backend, for a device that has no other."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...base.compiler import never_compiled
from ...base.errors import refuse_capture, warn
from ...devices.protocol import PROTOCOL, Backend, Buffer, Tally, Verdict
from ...devices.self_checks import SelfChecks
from ...devices.verdicts import any_of
from . import arithmetic, compat, memory

FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
_SAMPLE = 70_000  # Elements. A foreach operator joins the answers of chunks of 65,536.


class Peaks:
    """Whether any of some floats on one device is NaN or Inf."""

    def __init__(self, parts: list[Any]) -> None:
        self.values = parts[0] if len(parts) == 1 else torch.cat(parts)

    @never_compiled
    def __bool__(self) -> bool:
        with unseen():
            return not all(map(math.isfinite, arithmetic.read(self.values)))


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Keeps our operations from autograd, from a trace, and from the program's own modes."""
    with (
        compat.without_modes(),
        compat.without_overrides(),
        compat.without_transforms(),
        torch.no_grad(),
    ):
        yield


class Operators(Backend):
    protocol, name, takes_views = PROTOCOL, "torch", True

    def __init__(self, kind: str) -> None:
        self.device, self._checks = kind, SelfChecks()
        self._finders: dict[Any, Callable[[Sequence[Any]], Any]] = {}
        self._warned: set[Any] = set()

    def works(self, device: Any, dtype: Any) -> bool:
        """Each dtype's operators are tried on first use."""
        if self.device == "cuda" and torch.cuda.is_current_stream_capturing():
            refuse_capture()
        problem = self._checks.problem(dtype, lambda: self._self_check(device, dtype))
        if problem and dtype not in self._warned:
            self._warned.add(dtype)
            warn(
                f"{self.device} tensors of {dtype} are copied to the host, which is slow. torch's "
                f"operators failed on them there: {problem}"
            )
        return not problem

    def passes_nan_on(self, device: Any, dtype: Any) -> bool:
        """Whether a largest magnitude does."""
        return self.works(device, dtype) and dtype in self._finders

    def accepts(self, buffer: Buffer) -> bool:
        return self.works(buffer.owner.device, memory.DTYPE_OF[buffer.format])

    def accepts_scale(self, scale: Buffer) -> bool:
        is_number = scale.owner.dtype in (*FLOATS, torch.int32, torch.int64)
        return is_number and not scale.owner.is_neg()

    def find_nonfinite(self, buffers: Sequence[Buffer]) -> Verdict:
        with unseen():
            tensors = [_reals(each) for each in buffers if not each.format.always_finite]
            alike = _grouped([each for each in tensors if each.numel()], _place_and_type)
            devices = _grouped([*alike.values()], lambda own: own[0].device)
            return any_of([self.find_in_alike(each) for each in devices.values()])

    def find_in_alike(self, groups: Sequence[Sequence[Any]]) -> Verdict:
        """Real tensors on one device, none empty, in groups of one dtype."""
        with unseen():
            return Peaks(self._peaks(groups))

    def stats(self, buffers: Sequence[Buffer]) -> list[Tally]:
        tallies: dict[int, Tally] = {}
        with unseen():
            for numbers in _grouped(range(len(buffers)), lambda n: buffers[n].device).values():
                own = arithmetic.tallies([_tensor(buffers[number]) for number in numbers])
                tallies.update(zip(numbers, own, strict=True))
        return [tallies[number] for number in range(len(buffers))]

    def unscale(self, sources: Sequence[Buffer], targets: Sequence[Buffer], scale: Any) -> Verdict:
        with unseen():
            pairs = []
            for source, target in zip(sources, targets, strict=True):
                if (written := _reals(target)).numel():
                    pairs.append((written if source is target else _reals(source), written))
            alike = _grouped(pairs, lambda pair: (pair[0].dtype, *_place_and_type(pair[1])))
            devices = _grouped([*alike.values()], lambda own: own[0][1].device)
            sides = [[tuple(zip(*own, strict=True)) for own in x] for x in devices.values()]
            return any_of([self._unscale(groups, scale) for groups in sides])

    def unscale_alike(self, groups: Sequence[Sequence[Any]], scale: float | Buffer) -> Verdict:
        """In place, of such tensors as ``find_in_alike`` takes."""
        with unseen():
            return self._unscale([(own, own) for own in groups], scale)

    def to_host(self, buffer: Buffer) -> NDArray[Any]:
        with unseen():
            copy = memory.dense(_tensor(buffer).cpu())
        return copy.as_array()

    def from_host(self, values: NDArray[Any], buffer: Buffer) -> None:
        if not values.size:
            return
        with unseen(), torch.inference_mode(buffer.owner.is_inference()):
            raw = torch.from_numpy(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
            _tensor(buffer).copy_(raw.view(memory.DTYPE_OF[buffer.format]).reshape(buffer.shape))

    def _peaks(self, groups: Sequence[Sequence[Any]]) -> list[Any]:
        return [self._finders.get(own[0].dtype, arithmetic.marks)(own) for own in groups]

    def _unscale(self, groups: Sequence[Any], scale: float | Buffer) -> Verdict:
        factor = arithmetic.Factor(_tensor(scale) if isinstance(scale, Buffer) else scale)
        for sources, targets in groups:
            with torch.inference_mode(any(map(torch.is_inference, targets))), torch.no_grad():
                arithmetic.multiply(sources, targets, factor)
        return Peaks(self._peaks([targets for _, targets in groups]) + factor.marks)

    def _self_check(self, device: Any, dtype: Any) -> str | None:
        fmt = memory.FORMAT_OF[dtype]
        with unseen(), torch.inference_mode(False), torch.no_grad():
            host = torch.ones(_SAMPLE, dtype=torch.float32, device="cpu")
            if not fmt.always_finite:
                host[-1] = math.nan
            sample = host.to(dtype).to(device)
            (tally,) = arithmetic.tallies([sample])
            if (tally.nan, tally.min, tally.max) != (not fmt.always_finite, 1, 1):
                return f"they gave {tally}"
            if fmt.always_finite:
                return None
            sample = torch.view_as_real(sample) if fmt.part else sample
            arithmetic.multiply([sample], [sample], arithmetic.Factor(0.5))
            if not _finds(arithmetic.marks, sample):
                return "they missed a NaN"
            with contextlib.suppress(NotImplementedError):
                if sample.dtype in FLOATS and _finds(arithmetic.peaks, sample):
                    self._finders[sample.dtype] = arithmetic.peaks
        return None


def _finds(finder: Callable[[Sequence[Any]], Any], sample: Any) -> bool:
    """Whether it finds the NaN at the end of the sample, wherever that is put."""
    before, nan = sample[:-1], sample[-1:]
    bad = [sample, nan, torch.cat([nan, before]), torch.cat([before[:777], nan, before])]
    found = arithmetic.read(finder([before, *bad]))
    return [math.isfinite(each) for each in found] == [True] + [False] * 4


def _tensor(buffer: Buffer) -> Any:
    """The buffer's memory as it lies, which may be a part of its owner's."""
    owner, size = buffer.owner, buffer.format.size
    strides = tuple([step // size for step in buffer.strides])
    if memory.is_opaque(owner):
        if buffer.shape == owner.shape and not buffer.address:
            return owner
        return owner.flatten().clone().as_strided(buffer.shape, strides, buffer.address // size)
    skipped = (buffer.address - owner.data_ptr()) // size
    is_whole = not skipped and (buffer.shape, strides) == (owner.shape, owner.stride())
    if is_whole and not (owner.is_neg() or owner.is_conj()):
        return owner
    layout = owner.storage_offset() + skipped, buffer.shape, strides
    return owner.new_empty(0).set_(owner.untyped_storage(), *layout)


def _reals(buffer: Buffer) -> Any:
    return torch.view_as_real(_tensor(buffer)) if buffer.format.part else _tensor(buffer)


def _place_and_type(tensor: Any) -> tuple[Any, Any]:
    return tensor.device, tensor.dtype


def _grouped(items: Sequence[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


for_kind: Callable[[str], Operators] = functools.cache(Operators)
