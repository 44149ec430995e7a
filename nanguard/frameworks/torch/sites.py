"""Where a torch op was called, in which phase, and which forward call a backward op stems from."""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
import os
import re
import sys
import threading
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from ...base import patching, stack
from ...base.stack import Line, Site
from ...tracing.names import Names
from . import compat

_MODULE_CALL = torch.nn.Module.__call__.__code__
_STARTS_BACKWARD = torch.autograd.__file__
_TORCH = os.path.dirname(torch.__file__)
_CLIPPING = os.path.join(_TORCH, "nn", "utils", "clip_grad.py")
_CHECKPOINT = os.path.join(_TORCH, "utils", "checkpoint.py")
_OPTIMIZING = (
    os.path.join(_TORCH, "optim", ""),
    os.path.join(_TORCH, "amp", "grad_scaler.py"),
    _CLIPPING,
)
_RING = 1 << 18  # Nodes of one graph that can be traced back to their lines.
_MOST_SITES = (1 << 16) - 1


class _Ring:
    """The sites of one thread's autograd nodes, by sequence number. Its size never changes."""

    def __init__(self, start: int) -> None:
        self.slots = np.zeros(_RING, np.uint16).data  # No page is touched until it is used.
        self.start = self.end = start

    def get(self, number: int) -> int | None:
        is_held = max(self.start, self.end - _RING) <= number < self.end
        return self.slots[number % _RING] if is_held else None

    def fill(self, end: int, slot: int) -> None:
        number = self.end if end - self.end < _RING else end - _RING
        while number < end:
            self.slots[number % _RING] = slot
            self.end = number = number + 1


class _Slots:
    """A small number for each site."""

    def __init__(self) -> None:
        self.of_site: dict[Site, int] = {}
        self.sites: dict[int, Site] = {}
        self._on_line: dict[object, list[Site]] = {}
        self._next = itertools.count()

    def add(self, site: Site) -> int:
        """A module that is made anew in each step takes its dead forerunner's."""
        if len(self.of_site) >= _MOST_SITES:
            self.of_site.clear()
            self._on_line.clear()
        same_line = self._on_line.setdefault(site[:3], [])
        for old in same_line:
            if old.module and old.module() is None:
                same_line.remove(old)
                slot = self.of_site.pop(old)
                break
        else:
            slot = next(self._next) % _MOST_SITES + 1
        same_line.append(site)
        self.of_site[site], self.sites[slot] = slot, site
        return slot


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.seen = compat.next_node_number()
        self.ring: _Ring | None = None


class Sites:
    def __init__(self, names: Names) -> None:
        self._names = names
        self.local = _PerThread()
        self._rings: collections.deque[_Ring] = collections.deque(maxlen=16)
        self._slots = _Slots()
        self._last_root: object = None

    def record(self, op: str, end: int) -> None:
        """The nodes made since the last call, up to number ``end``, are this op's."""
        local = self.local
        if (ring := local.ring) is None:
            ring = local.ring = _Ring(min(local.seen, end - 1))
            self._rings.append(ring)
        local.seen = end
        # With gradients off, the node is a custom Function's, and we are in its forward.
        op, frame = (None if torch.is_grad_enabled() else _custom_function()) or (op, None)
        site = stack.here(op, _MODULE_CALL, frame or sys._getframe(1))
        ring.fill(end, self._slots.of_site.get(site) or self._slots.add(site))
        if (root := site.root) is not None and root is not self._last_root:
            self._names.roots.add(root())
            self._last_root = root

    def record_write(self, op: str, tensor: Any) -> None:
        """After a write to a view, autograd makes a CopySlices node."""
        is_view = isinstance(tensor, torch.Tensor) and compat.base_of(tensor) is not None
        if is_view and tensor.requires_grad and torch.is_grad_enabled():
            self.record(op, compat.next_node_number() + 1)

    def locate(self, op: str) -> tuple[Site, str]:
        """Grad mode does not tell the phase under create_graph or checkpointing; the stack does."""
        site, node = stack.here(op, _MODULE_CALL), compat.running_node()
        frame: FrameType | None = sys._getframe(1)
        hand_written, closure = None, stack.run_closure.__code__
        while (
            frame is not None and (file := (code := frame.f_code).co_filename) != _STARTS_BACKWARD
        ):
            if file == _CHECKPOINT or code is closure:
                return site, "forward"
            if node is None:
                if file.startswith(_OPTIMIZING):
                    return site, "optimizer"
            elif hand_written is None and stack.owner_of(file) is not stack.Owner.FRAMEWORK:
                hand_written = Line(file, frame.f_lineno)
            frame = frame.f_back
        if node is None:
            return site, "forward"
        forward = self._forward_site(node) or site._replace(op=_op_of(node), module=None)
        return forward._replace(inside=hand_written or forward.inside), "backward"

    def _forward_site(self, node: Any) -> Site | None:
        """Numbers are per thread, and a node does not say which thread made it."""
        rings = [*filter(None, [self.local.ring]), *reversed(self._rings)]
        slots = (ring.get(compat.number_of_node(node)()) for ring in rings)
        sites = [self._slots.sites[slot] for slot in slots if slot is not None]
        wanted = _op_of(node).replace("_", "").lower()
        matching = (site for site in sites if site.op.replace("_", "").lower() == wanted)
        return next(matching, sites[0] if sites else None)


def _custom_function() -> tuple[str, FrameType | None] | None:
    """The name of the autograd.Function whose forward is running, and the frame that called it."""
    for frame in stack.frames():
        if (name := function_with(code := frame.f_code)) is not None:
            context = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if isinstance(context, torch.autograd.function.FunctionCtx):  # Classes can share code.
                name = type(context).__name__.removesuffix("Backward")
            return name, frame.f_back
    return None


@functools.lru_cache(maxsize=4096)
def function_with(forward: CodeType) -> str | None:
    """``Function.apply`` itself may be native code, which leaves no frame."""
    for cls in patching.definers(torch.autograd.Function, "forward"):
        if getattr(inspect.unwrap(vars(cls)["forward"]), "__code__", None) is forward:
            return cls.__name__
    return None


def is_clipping() -> bool:
    return any(frame.f_code.co_filename == _CLIPPING for frame in stack.frames())


def _op_of(node: Any) -> str:
    name = re.sub(r"Backward\d*$", "", node.name().rpartition(":")[2])
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
