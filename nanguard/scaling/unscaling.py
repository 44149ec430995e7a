"""``unscale_`` and ``unscale``. Everything is validated before the first write."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from ..base.compiler import breaks_graph, never_compiled
from ..base.errors import UnreadableError, quoted
from ..checks import all_finite
from ..devices import dispatch
from ..devices.dispatch import Job
from ..devices.formats import Format, format_of
from ..devices.protocol import Buffer, Verdict
from ..tensors import fast_path, frameworks, nest
from ..tensors.adapter import Adapter, Destination, Role, Tracing, unknown_dtype
from ..tensors.nest import Leaf
from .arguments import read_dtype, read_scale, result_format, scale_value
from .overlap import distinct

_INTERRUPTED = (
    "nanguard was interrupted while unscaling. Some or all of the results may have been written, "
    "so discard them: a second unscale_ would divide those twice."
)


@breaks_graph
def unscale_(x: Any, scale: Any) -> Verdict:
    """Multiply ``x`` by ``1 / scale`` in place. Return whether any result is NaN or Inf.

    Memory that is listed twice is unscaled once. If anything is wrong with the arguments, nothing
    is changed. For tensors on a GPU, the answer waits for the device only when it is read as a
    bool.

    Args:
        x: A tensor, or any list or dict that holds tensors. A model or an optimizer stands for its
            gradients.
        scale: The loss scale: a number, or a tensor of one element.
    """
    try:
        if (found := fast_path.unscale_(x, scale)) is not None:
            return found
    except (KeyboardInterrupt, SystemExit) as interrupt:
        interrupt.add_note(_INTERRUPTED)
        raise
    return _unscale_(x, scale)


@never_compiled
def _unscale_(x: Any, scale: Any) -> Verdict:
    found: Verdict | None
    try:
        if (found := fast_path.unscale_on_device(x, scale)) is not None:
            return found
        batch = _Batch(read_scale(scale))
        is_converted = batch.scale is not scale
        if is_converted and (found := fast_path.unscale_on_device(x, batch.scale)) is not None:
            return found
        require_declared(leaves := list(nest.walk(x, gradients=True)))
        for shortcut in fast_path.unscale_, fast_path.unscale_on_device:
            if (found := shortcut([leaf.value for leaf in leaves], batch.scale)) is not None:
                return found
    except (KeyboardInterrupt, SystemExit) as interrupt:
        interrupt.add_note(_INTERRUPTED)
        raise
    for leaf in leaves:
        destination = _writable(leaf, "Use unscale, which returns new tensors")
        batch.add(leaf.name, destination.buffers, destination, None)
    return batch.run(distinct(batch.jobs, reads_matter=False))[1]


@never_compiled
def unscale(x: Any, scale: Any, *, dtype: Any = None, out: Any = None) -> tuple[Any, Verdict]:
    """Return ``x`` times ``1 / scale``, and whether any result is NaN or Inf.

    The result has the structure of ``x``; for a model or an optimizer, it is a dict of its
    gradients. Inside ``jax.jit`` or ``tf.function`` both results are traced.

    Args:
        x: A tensor, any list or dict that holds tensors, a model or an optimizer.
        scale: The loss scale: a number, or a tensor of one element.
        dtype: ``"float32"`` widens 16-bit gradients, for float32 master weights.
        out: Tensors to write the result into, with the structure of ``x``.
    """
    wanted = read_dtype(dtype)
    leaves, rebuild = nest.flatten(x)
    require_declared(leaves)
    tracers = map(tracing_of, [scale, *(leaf.value for leaf in leaves)])
    if (tracing := next(filter(None, tracers), None)) is not None:
        if out is not None:
            raise TypeError("out cannot be written inside a traced function")
        results, found = _traced(tracing, leaves, scale, wanted)
        return rebuild(iter(results)), found

    batch = _Batch(read_scale(scale))
    if out is not None:
        for leaf, target in _paired(leaves, out):
            destination = _writable(target, "Leave out as None to get new tensors")
            batch.add(leaf.name, leaf.ask(leaf.require_adapter().sources), destination, wanted)
        return out, batch.run(distinct(batch.jobs, reads_matter=True))[1]
    for leaf in leaves:
        adapter = leaf.require_adapter()
        sources = leaf.ask(adapter.sources)
        fmt = result_format(leaf.name, sources[0].format, wanted, batch.scale)
        batch.add(leaf.name, sources, leaf.ask(adapter.allocate, fmt), wanted)
    results, found = batch.run(distinct(batch.jobs, reads_matter=False))
    return rebuild(iter(results)), found


def unscale_into_own(adapter: Adapter, pairs: Iterable[tuple[Any, Any]], scale: Any) -> Verdict:
    """``unscale(out=...)`` for targets that the caller made, and that so overlap nothing."""
    batch = _Batch(read_scale(scale))
    for source, target in pairs:
        batch.add("", adapter.sources(source), adapter.overwrite(target), None)
    return batch.run(batch.jobs)[1]


def require_declared(leaves: Sequence[Leaf]) -> None:
    """To scale a constant is as wrong as to leave a gradient, and an attribute may be either."""
    for leaf in leaves:
        if leaf.role is Role.ATTRIBUTE:
            raise TypeError(
                f"cannot tell whether to scale {quoted(leaf.name)}: it is an attribute of its "
                "container, not a field or an item. Make it one, or pass only the tensors to scale"
            )
    if unclaimed := [leaf for leaf in leaves if leaf.role is Role.UNCLAIMED]:
        claimed = {_place(leaf) for leaf in leaves if leaf.role is not Role.UNCLAIMED}
        for leaf in unclaimed:
            if _place(leaf) not in claimed:
                raise TypeError(
                    f"cannot tell whether to scale {quoted(leaf.name)}: the model refers to its "
                    "tensor without registering it, so another call may unscale it too. Register "
                    "it, pass its owner in the same call, as in [model, other], or pass the "
                    "optimizer"
                )


def _place(leaf: Leaf) -> Hashable:
    """Paddle makes a new object each time that it is asked for a gradient."""
    return (leaf.adapter and leaf.adapter.place(leaf.value)) or id(leaf.value)


class _Batch:
    """The work of one call."""

    def __init__(self, scale: float | Buffer) -> None:
        self.scale = scale
        self.jobs: list[Job] = []
        self._destinations: list[Destination] = []

    def add(
        self, name: str, sources: Sequence[Buffer], destination: Destination, wanted: Format | None
    ) -> None:
        targets = destination.buffers
        if sources is not targets:
            have, need = ([f"{b.shape} on {b.device}" for b in side] for side in (targets, sources))
            if have != need:
                raise ValueError(
                    f"out for {quoted(name)} has shape {', '.join(have)}, not {', '.join(need)}"
                )
        for source, target in zip(sources, targets, strict=True):
            fmt = result_format(name, source.format, wanted or target.format, self.scale)
            if fmt is not target.format:
                raise ValueError(f"out for {quoted(name)} is {target.format.name}, not {fmt.name}")
            self.jobs.append(Job(name, source, target))
        self._destinations.append(destination)

    def run(self, jobs: list[Job]) -> tuple[list[Any], Verdict]:
        scale = self.scale
        if isinstance(scale, Buffer) and not dispatch.can_take(scale, jobs):
            scale = scale_value(scale)
            for name, source, _ in jobs:
                result_format(name, source.format, None, scale)
        try:
            found = dispatch.unscale(jobs, scale)
            if any(destination.must_wait for destination in self._destinations):
                found = bool(found)
            results = [destination.finish() for destination in self._destinations]
        except (KeyboardInterrupt, SystemExit) as interrupt:
            interrupt.add_note(_INTERRUPTED)
            raise
        if any(destination.partly_hidden for destination in self._destinations) and found:
            found = not all_finite(results)
        return results, found


def _writable(leaf: Leaf, remedy: str) -> Destination:
    adapter = leaf.require_adapter()
    if adapter.is_parameter(leaf.value):
        raise ValueError(
            f"{quoted(leaf.name)} is a parameter, and unscaling would divide the weights. "
            "Pass the model, the optimizer or the gradients"
        )
    destination = leaf.ask(adapter.overwrite)
    for buffer in destination.buffers:
        if not buffer.writable and buffer.numel:
            raise ValueError(f"cannot write to {quoted(leaf.name)}: it is read-only. {remedy}")
    return destination


def _paired(leaves: list[Leaf], out: Any) -> Iterable[tuple[Leaf, Leaf]]:
    """By name, so that the order of a dict's keys does not matter."""
    targets = [x for x in nest.walk(out, gradients=True) if x.role is not Role.ATTRIBUTE]
    ordered = [sorted(side, key=lambda leaf: leaf.name) for side in (leaves, targets)]
    names, target_names = ([leaf.name for leaf in side] for side in ordered)
    if names != target_names:
        odd = max(set(names) ^ set(target_names), default=None)
        detail = f"only one has {quoted(odd)}" if odd else "they hold different tensors"
        raise ValueError(f"out must have the structure of x, but {detail}")
    for leaf, target in zip(*ordered, strict=True):
        sparse = any(each.require_adapter().is_sparse(each.value) for each in (leaf, target))
        if sparse and leaf.value is not target.value:
            raise TypeError(f"out cannot be used for {quoted(leaf.name)}, as one side is sparse")
        yield leaf, target


def tracing_of(value: Any) -> Tracing | None:
    adapter = frameworks.adapter_for(type(value))
    return None if adapter is None else adapter.tracing(value)


def _traced(
    tracing: Tracing, leaves: list[Leaf], scale: Any, wanted: Format | None
) -> tuple[list[Any], Any]:
    """A traced scale has no value to validate, so a bad one sets ``found_inf``."""
    known = None if tracing_of(scale) else scale_value(read_scale(scale))
    if known is None and math.prod(scale.shape) != 1:
        raise ValueError(f"scale must have one element, and its shape is {scale.shape}")
    results = []
    for leaf in leaves:
        leaf.require_adapter()
        dtype = tracing.dtype(leaf.value)
        if (source := format_of(dtype)) is None:
            raise UnreadableError(unknown_dtype(dtype).reason, leaf.name)
        fmt = result_format(leaf.name, source, wanted, known)
        results.append(tracing.unscale(leaf.value, known or scale, fmt))
    return results, ~tracing.all_finite(results, known is not None or tracing.scale_is_good(scale))
