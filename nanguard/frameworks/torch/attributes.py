"""What torch's modules, optimizers and tensors hold that they do not register."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ...tensors import objects
from ...tensors.adapter import NO_ATTRIBUTES, Attributes, Deferred, Member, Role, join
from ..lightning import compat as metrics
from . import compat, memory, quantized, script

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_HOOKS = objects.hook_names(torch.nn.Module())
_NORMS = (WeightNorm, SpectralNorm)
_OF_SCRIPT = _OF_EVERY_MODULE | compat.OF_SCRIPT
_OF_METRIC = _OF_EVERY_MODULE | metrics.NOT_STATE


def of_model(model: Any) -> Attributes:
    modules = list(model.named_modules())
    metric = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    found: list[Member] = []
    extra: list[Member] = []
    hooked: list[Member] = []
    for path, module in modules:
        if isinstance(module, fsdp):  # It keeps the flat parameter, of which the others are views.
            continue
        if isinstance(module, script.MODULE):
            found += objects.attributes(module, path, _OF_SCRIPT)
            found += script.attributes(module, path)
            continue
        if isinstance(module, metric):
            found += _metric_state(module, path)
            own = objects.attributes(module, path, _OF_METRIC)
        else:
            own = objects.attributes(module, path, _OF_EVERY_MODULE)
        if own and quantized.packs_weights(module):  # These are among the model's members.
            own = [member for member in own if type(member.value) is not script.OBJECT]
        if hooks := objects.hooks(module, path, _HOOKS):
            hooked += hooks
            own = _without_stale(module, path, own, [member.value for member in hooks])
        found += own
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            extra.append(Member(join(path, "_extra_state"), Deferred(_extra_state, module)))
    return Attributes(found + extra + hooked, [module for _, module in modules])


def of_optimizer(optimizer: Any) -> Attributes:
    found = objects.attributes(optimizer, "", ("state", "param_groups"))
    for number, group in enumerate(optimizer.param_groups):
        found += [
            Member(f"param_groups.{number}.{key}", value)
            for key, value in group.items()
            if key != "params"
        ]
    # `defaults` repeats what is in the groups, where it has the better name.
    found.sort(key=lambda member: member.name == "defaults")
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    return Attributes(found, parameters, of_optimizer=True)


def of_tensor(tensor: Any) -> Attributes:
    """Such as the scales that bitsandbytes keeps in ``quant_state`` and ``SCB``."""
    if type(tensor) is torch.nn.Parameter:  # FSDP's private ones are its scratch space.
        return Attributes(objects.public(tensor)) if vars(tensor) else NO_ATTRIBUTES
    if quantized.is_torchs_wrapper(tensor):
        return NO_ATTRIBUTES
    own = objects.attributes(tensor)
    # A weight may refer back to its layer, which is no part of it.
    return Attributes([m for m in own if not issubclass(type(m.value), torch.nn.Module)])


def has_values(tensor: Any) -> bool:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return False
    if isinstance(tensor, compat.FakeTensor):
        return False
    if type(tensor) not in memory.PLAIN_CLASSES or tensor.layout is not torch.strided:
        return True
    try:
        # FSDP leaves views of a freed shard in place of the parameters.
        return bool(tensor.untyped_storage().nbytes() or not tensor.numel())
    except RuntimeError:  # It has values, and no storage of its own.
        return True


def place(tensor: Any) -> Hashable | None:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    try:
        address = tensor.data_ptr()
        layout = tensor.device, tensor.dtype, tensor.shape, tensor.stride()
    except (RuntimeError, ValueError):  # It is sparse, nested, opaque or lazy.
        return None
    return (address, *layout) if address else None


def open_opaque(obj: Any) -> list[Member] | None:
    if not issubclass(type(obj), getattr(sys.modules.get("torch.export"), "ExportedProgram", ())):
        return script.open_opaque(obj)
    return [
        *(Member(name, each, Role.PLAIN) for name, each in obj.named_parameters()),
        *(Member(name, each, Role.BUFFER) for name, each in obj.named_buffers()),
        *(Member(name, each) for name, each in obj.constants.items()),
    ]


def _without_stale(module: Any, path: str, own: list[Member], hooks: list[Any]) -> list[Member]:
    """Weight norm, spectral norm and pruning make a weight anew before each forward pass."""
    norms = {join(path, hook.name): hook for hook in hooks if type(hook) in _NORMS}
    pruned = {
        join(path, name.removesuffix("_mask"))
        for name in compat.buffers_of(module)
        if name.removesuffix("_mask") + "_orig" in compat.parameters_of(module)
    }
    return [
        Member(m.name, Deferred(_next_weight, module, norms[m.name], m.value))
        if m.name in norms
        else m
        for m in own
        if m.name not in pruned
    ]


def _next_weight(module: Any, norm: Any, weight: Any) -> list[Member]:
    """Finite parameters can give a bad weight, as when a row's norm is 0."""
    if has_values(weight) and not weight.detach().isfinite().all():
        options = {"do_power_iteration": False} if type(norm) is SpectralNorm else {}
        with torch.no_grad():
            weight = norm.compute_weight(module, **options)
    return [Member("", weight)]


def _extra_state(module: Any) -> list[Member]:
    return [Member("", module.get_extra_state())]


def _metric_state(metric: Any, path: str) -> Iterator[Member]:
    own = vars(metric)
    for name, default in metrics.defaults_of(metric).items():
        if isinstance(state := own.get(name), list):  # It starts empty, so all of it is data.
            yield Member(join(path, name), state, Role.PLAIN)
        else:
            yield Member(join(path, name), Deferred(_as_setting, state, default))


def _as_setting(state: Any, default: Any) -> list[Member]:
    pair = state, default
    if not all(type(x) is torch.Tensor and x.layout is torch.strided for x in pair):
        return []
    is_comparable = state.is_floating_point() and state.device == default.device
    is_unchanged = is_comparable and not state.is_meta and torch.equal(state, default)
    return [Member("", state, Role.SETTING)] if is_unchanged else []
