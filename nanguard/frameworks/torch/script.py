"""The tensors that TorchScript keeps in C++: attributes, and the constants of its graphs."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

import torch

from ...base.private import Unsupported
from ...tensors.adapter import Deferred, Member, Refusal, Role, join
from . import compat

# torch is removing TorchScript, and no other model may depend on these names.
MODULE, FUNCTION = (getattr(torch.jit, name, ()) for name in ("ScriptModule", "ScriptFunction"))
OBJECT = getattr(torch, "ScriptObject", ())

_SCALAR_TYPES = frozenset(
    f"{name}Type" for name in ("Int", "Float", "Bool", "None", "String", "DeviceObj", "Function")
)

_LAYOUT_OPS = {"slice", "select", "narrow", "index", "unsqueeze", "squeeze", "expand", "expand_as"}
_LAYOUT_OPS |= {"view", "reshape", "repeat", "transpose", "permute", "contiguous", "clone"}
_LAYOUT_OPS |= {"to", "type_as", "detach"}
_BOUND_OPS = {"min", "max", "minimum", "maximum", "fmin", "fmax", "lt", "le", "gt", "ge", "eq"}
_BOUND_OPS |= {"clamp", "clamp_min", "clamp_max", "clip"}
_MASK_OPS = {"add", "baddbmm", "scaled_dot_product_attention", "CallMethod"}


def attributes(module: Any, prefix: str) -> list[Member]:
    """Its parameters and buffers too, which the search knows already."""
    shown = {name for name, _ in module.named_children()}
    try:
        return list(_held(compat.compiled_part(module), prefix, shown))
    except Unsupported as error:
        return [Member(prefix, Refusal(str(error)))]


def _held(compiled: Any, prefix: str, shown: Container[str] = ()) -> Iterator[Member]:
    layout = compat.script_layout(compat.type_getter(compiled)())
    for name in layout.get_attributes():
        try:
            value = compiled.getattr(name)
        except RuntimeError:
            value = Refusal("it is of a TorchScript class that this program has not defined")
        yield Member(join(prefix, name), value)
    # Freezing may keep a submodule, which Python's wrapper then does not list.
    for name, _ in layout.get_modules():
        if name not in shown:
            yield from _held(compiled.getattr(name), join(prefix, name))
    yield Member(prefix, Deferred(_of_methods, compiled))


def open_opaque(obj: Any) -> list[Member] | None:
    cls = type(obj)
    if cls is FUNCTION:
        return [Member("", Deferred(_constants, obj))]
    return [Member("", Deferred(_state, obj))] if cls is OBJECT else None


def _state(obj: Any) -> list[Member]:
    """Of an instance of a C++ class, such as a quantized layer's packed weights."""
    name = compat.type_getter(obj)().qualified_name()
    if ".c10d." in name:  # A process group.
        return []
    if "__getstate__" not in compat.method_lister(obj)():
        raise TypeError(f"{name} does not show its state")
    return [Member("", compat.method_getter(obj)("__getstate__")())]


def _of_methods(compiled: Any) -> Iterator[Member]:
    for name in compat.method_lister(compiled)():
        yield from _constants(compat.method_getter(compiled)(name))


def _constants(function: Any) -> Iterator[Member]:
    """Freezing turns the weights into these, and tracing any tensor that is not registered."""
    graph = function.graph
    if graph.findNode("prim::CallFunction") is not None:
        graph = function.inlined_graph
    for node in graph.findAllNodes("prim::Constant"):
        output = node.output()
        if output.type().kind() in _SCALAR_TYPES:
            continue
        label, value = output.debugName(), output.toIValue()
        if label.startswith("self."):
            yield Member(label.removeprefix("self."), value)
        else:
            role = _role(output, value) if isinstance(value, torch.Tensor) else None
            yield Member(f"constants.{label}", value, role)
    for node in graph.findAllNodes("prim::ConstantMKLDNNTensor"):
        yield Member(f"constants.{node.output().debugName()}", node.t("value"))


def _role(output: Any, tensor: Any) -> Role | None:
    """A constant has no name to go by, but the graph says what it is for."""
    uses = set(_uses(output))
    if not tensor.ndim or (uses and uses <= _BOUND_OPS):
        return Role.SETTING
    # With one axis, what is added is a layer's bias.
    return Role.MASKED if sum(n > 1 for n in tensor.shape) > 1 and uses <= _MASK_OPS else None


def _uses(output: Any) -> Iterator[str]:
    for use in output.uses():
        op = use.user.kind().partition("::")[2].removesuffix("_")
        if op in _LAYOUT_OPS:
            yield from _uses(use.user.output()) if use.offset == 0 else ()
        elif op != "size":
            yield op
