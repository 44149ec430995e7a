"""torch's models, optimizers and scalers, for the tracer and the guard."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ...base.patching import Undo
from ...base.private import Missing, Unsupported, always
from ...devices.protocol import Verdict
from ...devices.verdicts import any_of
from ...tensors import nest
from ...training import events
from ...training.adapter import F, Settings, TrainingAdapter
from ...training.compiled import Compiled
from ...training.graph import Graph
from ...training.scalers import ScalerAdapter, or_else
from ..transformers import compat as accelerate_compat
from . import compat, graphs, hooks, loaders, parallel, sizes, widening
from .adapter import optimizer_parameters
from .compiled import TorchCompiled
from .flags import TorchFlags
from .kept_graph import KeptGraph
from .master_weights import MasterWeights
from .operators import unseen

_SETTINGS = {"lr", "initial_lr", "momentum", "weight_decay", "eps"}
_EXACT = torch.int64, torch.int32, torch.bool
_DIVISORS = {"exp_avg_sq", "square_avg", "sum", "exp_inf", "row_var", "col_var", "variance"}


class TorchScaler(ScalerAdapter):
    def is_on(self) -> bool:
        return bool(self.scaler.is_enabled())

    def scale(self) -> float:
        return float(self.scaler.get_scale())

    def is_at_floor(self) -> bool:
        return bool(self._is_floor(self.scale()))

    @or_else(always(math.nan))
    def divisor(self, optimizer: Any, *, is_raw: bool) -> Any:
        is_scaled = is_raw or compat.scaler_verdicts(self.scaler, optimizer) is None
        return scale if is_scaled and (scale := compat.scale_of(self.scaler)) is not None else 1.0

    @or_else(ScalerAdapter.floor_verdict)
    def floor_verdict(self) -> Any:
        scale = compat.scale_of(self.scaler)
        return self._is_floor(self.scale() if scale is None else scale.reshape(()))

    def _is_floor(self, scale: Any) -> Any:
        least = getattr(self.scaler, "_min_scale", 0)
        return (scale < 1) | (scale * self.scaler.get_backoff_factor() < least)

    def will_skip(self, optimizer: Any) -> bool:
        return bool(self.skip_verdict(optimizer))

    @or_else(always(True))
    def skip_verdict(self, optimizer: Any) -> Verdict:
        found = compat.scaler_verdicts(self.scaler, optimizer)
        return found is None or any_of([each.reshape(()) != 0 for each in found.values()])

    @or_else(always(None))
    def forgo_if(self, flag: Any, optimizer: Any, *, backs_off: Any) -> None:
        for own in (compat.scaler_verdicts(self.scaler, optimizer) or {}).values():
            own.copy_(torch.where(flag.to(own.device), backs_off.to(own.device, own.dtype), own))

    @or_else(ScalerAdapter.let_it_look)
    def forgo(self, optimizer: Any, *, backs_off: bool) -> None:
        compat.record_step(self.scaler, optimizer, found_inf=backs_off)

    def start_afresh(self) -> None:
        compat.forget_step(self.scaler)


class TorchTraining(TrainingAdapter):
    name, wrapped_child = "torch", compat.COMPILED_CHILD
    children_of = staticmethod(compat.children_of)
    parameters_of = staticmethod(compat.parameters_of)
    buffers_of = may_have_buffers = staticmethod(compat.buffers_of)
    statistics = "running_mean", "running_var"
    tensor, model, optimizer = torch.Tensor, torch.nn.Module, torch.optim.Optimizer
    scaler, scaler_adapter = torch.amp.GradScaler, TorchScaler
    flags, scheduler = TorchFlags(), torch.optim.lr_scheduler.LRScheduler
    parameter, generators = torch.nn.Parameter, (torch.Generator,)
    gradient = staticmethod(operator.attrgetter("grad"))
    steps, optimizer_clears, model_clears = ("step",), "zero_grad", "zero_grad"

    def backward_hooks(self) -> list[tuple[Any, str, Any]]:
        clip = torch.nn.utils.clip_grad, compat.CLIP_BY_NORM, hooks.clip
        hears_clips = not isinstance(compat.clip_by_norm, Missing)
        return [(torch.autograd, "backward", hooks.backward), *[clip] * hears_clips]

    def hook_updates(self, undo: Undo) -> None:
        hooks.updates(undo)

    def hook_modules(self, undo: Undo) -> None:
        hooks.modules(undo)

    def hook_optimizers(self, undo: Undo) -> None:
        for name in "__init__", "__setstate__":
            events.hook(undo, self, self.optimizer, name, hooks.made)
        hooks.first_steps(undo)

    def hook_loaders(self, undo: Undo) -> None:
        loaders.hook(undo)

    def stray_step_hooks(
        self,
        optimizer: Any,
        before: Callable[[Any, Any], tuple[Any, Any]],
        after: Callable[[], None],
    ) -> Callable[[Undo], None]:
        def with_self(_: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
            others, kwargs = before(args[1:], kwargs)
            return (args[0], *others), kwargs

        return hooks.StepHooks(
            "gate",
            (optimizer.register_step_pre_hook, with_self),
            (optimizer.register_step_post_hook, lambda *_: after()),
        )

    def bare(self, model: Any) -> Any:
        if isinstance(model, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)):
            return self.bare(model.module)
        inner = compat.children_of(model).get(self.wrapped_child)
        return model if inner is None else self.bare(inner)

    def bundle(self, models: Mapping[str, Any]) -> Any:
        return compat.bundle(models)

    def on_output(self, undo: Undo, module: Any, hook: Callable[[Any], None]) -> None:
        def heard(_: Any, __: Any, output: Any) -> None:
            if not torch.compiler.is_compiling():
                hook(output)

        if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
            undo.register(module.register_forward_hook, heard)

    def require_support(self, model: Any) -> None:
        if compat.is_joined(model):
            raise Unsupported(
                "a Guard cannot be used under Join: a rank that has run out of batches would "
                "take no part in its checks. Give each rank the same number of batches"
            )

    def is_compiled(self, model: Any) -> bool:
        return any(compat.is_compiled(module) for _, module in self.modules(model))

    def has_compiled(self) -> bool:
        return compat.has_compiled()

    def only_distributes(self, module: Any) -> bool:
        return isinstance(module, torch.nn.parallel.DistributedDataParallel)

    def set_training(self, module: Any, training: bool) -> None:
        module.train(training)

    def has_values(self, tensor: Any) -> bool:
        return tensor is not None and not torch.nn.parameter.is_lazy(tensor)

    def may_be_bad(self, tensor: Any) -> bool:
        return type(tensor) is not torch.Tensor or tensor.dtype not in _EXACT

    def is_on_host(self, tensor: Any) -> bool:
        return bool(tensor.is_cpu)

    def nbytes(self, tensor: Any) -> int:
        return int(tensor.numel() * tensor.element_size())

    def version(self, tensor: Any) -> int:
        return 0 if tensor.is_inference() else int(compat.version_of(tensor))

    def copy(self, tensor: Any) -> Any:
        return tensor.detach().clone().requires_grad_() if tensor.requires_grad else tensor.clone()

    def needs_gradient(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def is_float(self, tensor: Any) -> bool:
        return bool(tensor.is_floating_point())

    def detached(self, tensor: Any) -> Any:
        return tensor.detach().requires_grad_() if tensor.requires_grad else tensor.detach()

    def number(self, tensor: Any) -> Any:
        if type(tensor) is not torch.Tensor or not tensor.is_floating_point() or tensor.is_meta:
            return math.nan
        return tensor.item() if tensor.is_cpu else tensor.detach().float().reshape(()).clone()

    def to_host(self, tensor: Any, into: Any = None) -> Any:
        with unseen(), torch.inference_mode(False), torch.no_grad():
            own = sizes.local(tensor).detach()
            is_plain = type(own) is type(into) is torch.Tensor and own.layout is torch.strided
            if is_plain and (own.shape, own.dtype, own.layout) == (
                into.shape,
                into.dtype,
                into.layout,
            ):
                return into.copy_(own)
            return own.to("cpu", copy=True)

    def from_host(self, tensor: Any, values: Any) -> None:
        with unseen():
            own = sizes.local(tensor)
            is_alike = own.shape == values.shape and own.layout is torch.strided
            self.write(own, values if is_alike else values.to(own.device))

    def write(self, tensor: Any, values: Any) -> None:
        # Through .data, which leaves the version alone: a graph that is still needed may hold it.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            is_dense = tensor.layout is torch.strided
            if not is_dense or (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
                tensor.data = values.detach().clone()
            elif all(step or n == 1 for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
                tensor.data.copy_(values)

    def inner(self, optimizer: Any) -> Any:
        package = type(optimizer).__module__.partition(".")[0]
        if package == "accelerate":
            return self.inner(optimizer.optimizer)
        is_lightnings = package in ("lightning", "pytorch_lightning", "lightning_fabric")
        return self.inner(optimizer.optimizer) if is_lightnings else optimizer

    def parameters(self, optimizer: Any) -> list[Any]:
        if isinstance(optimizer, MasterWeights):
            of_master = {id(pair.master): pair.model for pair in optimizer._pairs}
            return [of_master.get(id(p), p) for p in _updated(optimizer)]
        return _updated(optimizer)

    def count_parameters(self, optimizer: Any) -> int:
        count = 0
        for group in _groups(optimizer):
            count += len(group["params"])
        return count

    def divisors(self, optimizer: Any) -> list[Any]:
        found = []
        for state in optimizer.state.values():
            for key in state if isinstance(state, dict) else ():
                if key in _DIVISORS:
                    found.append(state[key])
        return found

    def settings(self, optimizer: Any, parameter: Any) -> Settings:
        place = [id(each) for each in self.parameters(optimizer)].index(id(parameter))
        group, own = [(g, p) for g in _groups(optimizer) for p in g["params"]][place]
        rate, epsilon = group.get("lr"), group.get("eps")
        return Settings(
            0.0 if rate is None else float(rate),
            epsilon if isinstance(epsilon, float) else None,
            optimizer.state.get(own, {}),
        )

    def updated(self, optimizer: Any) -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
        states = getattr(optimizer, "state", {})
        return ((key, p, states.get(p, {})) for key, p in optimizer_parameters(optimizer))

    def save(self, optimizer: Any) -> Callable[[], None]:
        unique = {id(p): p for p in (*self.parameters(optimizer), *_updated(optimizer))}
        weights = [(p, p.detach().clone()) for p in unique.values()]
        state = {key: _copied(value) for key, value in optimizer.state.items()}

        def restore() -> None:
            for parameter, values in weights:
                self.write(parameter, values)
            optimizer.state.clear()  # First, so that the copy needs no more memory.
            optimizer.state.update({key: _copied(value) for key, value in state.items()})

        return restore

    def held(self, optimizer: Any) -> tuple[list[Any], Callable[[], None]]:
        leaves = (x for own in optimizer.state.values() for _, x in nest.plain_leaves(own))
        same = {id(each): each for each in leaves if isinstance(each, torch.Tensor)}
        state = {key: copy.deepcopy(own, dict(same)) for key, own in optimizer.state.items()}

        # Some optimizers, such as Prodigy, keep part of their state in their groups.
        groups = [
            (
                group,
                {k: v for k, v in group.items() if k not in _SETTINGS and type(v) in (int, float)},
            )
            for group in _groups(optimizer)
        ]

        def rearrange() -> None:
            for group, own in groups:
                group.update(own)
            optimizer.state.clear()
            optimizer.state.update({k: copy.deepcopy(v, dict(same)) for k, v in state.items()})

        return [*_updated(optimizer), *same.values()], rearrange

    def rates(self, optimizer: Any) -> tuple[float, ...]:
        rates = []
        for group in _groups(optimizer):
            rates.append(rate if type(rate := group.get("lr")) is float else _rate(rate))
        return tuple(rates)

    def cap_rates(self, optimizer: Any, caps: Sequence[float]) -> None:
        padded = itertools.chain(caps, itertools.repeat(max(caps)))  # For groups that came later.
        for group, cap in zip(_groups(optimizer), padded, strict=False):
            if isinstance(rate := group.get("lr"), torch.Tensor):
                rate.detach().clamp_(0, cap)
            elif isinstance(rate, numbers.Real):
                group["lr"] = min(max(float(rate), 0.0), cap)

    def has_raw_gradients(self, optimizer: Any) -> bool:
        return isinstance(optimizer, MasterWeights)

    def zero_gradient(self, parameter: Any) -> None:
        if parameter.grad is not None and parameter.grad.is_sparse:
            self.drop_gradient(parameter)
        elif parameter.grad is not None:
            parameter.grad.detach().zero_()

    def drop_gradient(self, parameter: Any) -> None:
        parameter.grad = None

    def note_refused(self, optimizer: Any) -> None:
        compat.note_step(optimizer)

    def no_grad(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = torch.no_grad()
        return context

    def records_gradients(self) -> bool:
        return bool(torch.is_grad_enabled())

    def is_in_backward(self) -> bool:
        return bool(compat.running_pass() != -1)

    def next_node(self) -> int:
        return int(compat.next_node_number())

    def node_of(self, tensor: Any) -> int | None:
        return None if (node := tensor.grad_fn) is None else compat.sequence_number(node)

    def graph(self, roots: Sequence[Any], known: Sequence[range], *, whole: bool) -> Graph:
        return KeptGraph(roots, known, whole=whole)

    def replica_group(self, optimizer: Any, models: Sequence[Any]) -> list[Any]:
        modules = (module for model in models for _, module in self.modules(model))
        return parallel.replica_group(self.parameters(optimizer), modules)

    def count_collectives(self) -> int:
        return int(compat.collective_counter(torch.distributed.group.WORLD)())

    def backward_from(self, outputs: Sequence[Any]) -> None:
        torch.autograd.backward(outputs, [torch.ones_like(x) / max(x.numel(), 1) for x in outputs])

    def unseen(self) -> AbstractContextManager[Any]:
        return unseen()

    def widen(self, undo: Undo) -> None:
        widening.widen(undo)

    def use_plain_attention(self, undo: Undo) -> None:
        from torch.nn import attention

        undo.enter(attention.sdpa_kernel(attention.SDPBackend.MATH))

    def compiled(self) -> Compiled:
        return TorchCompiled()

    def leaves(self, roots: Sequence[Any]) -> Iterator[Any]:
        return graphs.leaves(roots)

    def local(self, tensor: Any) -> Any:
        return sizes.local(tensor)

    def has_modes(self) -> bool:
        return bool(compat.mode_stack())

    def modes(self, parameters: Sequence[Any]) -> Callable[[Undo], None]:
        casts = [("cpu", torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"))]
        if kind := compat.accelerator():
            casts.append((kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)))
        needs = [(p, p.requires_grad) for p in parameters] if parameters else []
        return functools.partial(_enter_modes, torch.is_grad_enabled(), casts, needs)

    def prepare_replay(self, undo: Undo, parameters: Sequence[Any]) -> None:
        for parameter in parameters:
            undo.add(setattr, parameter, "grad", parameter.grad)
            self.drop_gradient(parameter)
        # These count calls, and may lie before the point that the replay stops at.
        events.mute_in_replays(undo, self, self.scheduler, "step")
        if (accelerate := sys.modules.get("accelerate")) and accelerate.state.is_initialized():
            events.mute_in_replays(undo, self, accelerate.Accelerator, accelerate_compat.counter())
        ddp = torch.nn.parallel.DistributedDataParallel
        events.hook(undo, self, ddp, "forward", parallel.alone_in_replays)

    def set_aside(self, undo: Undo, optimizer: Any) -> None:
        for group in _groups(optimizer):
            undo.add(group.update, dict(group))
            for setting in filter(torch.is_tensor, group.values()):
                undo.add(self.write, setting, setting.detach().clone())
        if isinstance(optimizer, MasterWeights):
            optimizer._set_aside(undo)

    def hidden_gradients(self, modules: Sequence[Any], *, amid_gathering: bool) -> str:
        return parallel.hidden_gradients(modules, amid_gathering=amid_gathering)

    def recover(self, model: Any) -> None:
        parallel.reset_shards([module for _, module in self.modules(model)])

    def fingerprint(self, loss: Any) -> Hashable:
        return graphs.fingerprint(loss)

    def uncompiled(self, function: F, *, recursive: bool = True) -> F:
        disabled: F = torch.compiler.disable(function, recursive=recursive)
        return disabled

    def random_state(self) -> Any:
        state = {"cpu": torch.default_generator.get_state()}
        if compat.accelerator() and (module := _started_accelerator()) is not None:
            state["accelerator"] = module.get_rng_state()
            if (count := module.device_count()) > 1:  # This makes no context on any of them.
                state["accelerators"] = [module.get_rng_state(index) for index in range(count)]
        return state

    def set_random_state(self, state: Any) -> None:
        torch.set_rng_state(state["cpu"])
        if "accelerator" not in state or not torch.accelerator.is_available():
            return
        module, each = torch.get_device_module(), state.get("accelerators", ())
        if len(each) == module.device_count():
            for index, own in enumerate(each):
                module.set_rng_state(own, index)
        else:  # There is one, or this is a dump from another machine.
            module.set_rng_state(state["accelerator"])


def _groups(optimizer: Any) -> Any:
    """Asking a MasterWeights for its groups would make it copy the gradients."""
    return (
        optimizer._optimizer if isinstance(optimizer, MasterWeights) else optimizer
    ).param_groups


def _rate(rate: Any) -> float:
    if isinstance(rate, torch.Tensor):
        return float(rate.detach()) if rate.is_cpu and rate.numel() == 1 else math.nan
    return float(rate) if isinstance(rate, numbers.Real) else math.nan


def _updated(optimizer: Any) -> list[Any]:
    found: list[Any] = []
    for group in _groups(optimizer):
        found += group["params"]
    return found


def _copied(state: Any) -> Any:
    """``deepcopy`` alone would copy the whole of a flat buffer for each view of it."""
    plain = [x for _, x in nest.plain_leaves(state) if type(x) is torch.Tensor and not vars(x)]
    return copy.deepcopy(state, {id(x): x.clone() for x in plain if not x.requires_grad})


def _started_accelerator() -> Any:
    """Asking for a GPU's random state would otherwise start it."""
    module = sys.modules.get(f"torch.{compat.accelerator()}")
    return module if module and getattr(module, "is_initialized", lambda: True)() else None


def _enter_modes(
    gradients: bool, casts: list[tuple[str, bool, Any]], needs: list[tuple[Any, bool]], undo: Undo
) -> None:
    if gradients and torch.is_inference_mode_enabled():
        undo.enter(torch.inference_mode(False))
    undo.add(torch.set_grad_enabled, torch.is_grad_enabled())
    torch.set_grad_enabled(gradients)
    for device, is_on, dtype in casts:
        if is_on or torch.is_autocast_enabled(device):
            undo.enter(torch.autocast(device, dtype, is_on))
    for parameter, needed in needs:
        undo.add(parameter.requires_grad_, parameter.requires_grad)
        parameter.requires_grad_(needed)


TRAINING = TorchTraining()
