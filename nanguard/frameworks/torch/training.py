"""The guard's kit for torch."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim import optimizer as optimizers

from ...base.private import always
from ...checks import scan
from ...report.render.summary import largest
from ...torch import MasterWeights
from ...tracing.training import is_bad
from ...training import events
from ...training.adapter import Context, F, Kit, Settings, Undo
from ...training.scalers import Scaler, or_else
from ..transformers import compat as accelerate_compat
from . import compat

_DIVIDES = re.compile("Div|Reciprocal|NllLoss|LinalgVectorNorm|Std")
_HAS_A_DOMAIN = re.compile(rf"{_DIVIDES.pattern}|Log[12B]|Xlogy|Sqrt|Rsqrt|Pow|Acos|Asin|Atanh")
_DIVISORS = ("exp_avg_sq", "square_avg", "sum", "exp_inf", "row_var", "col_var", "variance")


class TorchScaler(Scaler):
    def is_on(self) -> bool:
        return bool(self.scaler.is_enabled())

    def scale(self) -> float:
        return float(self.scaler.get_scale())

    def is_at_floor(self) -> bool:
        scale, least = self.scale(), getattr(self.scaler, "_min_scale", 0)
        return bool(scale < 1 or scale * self.scaler.get_backoff_factor() < least)

    @or_else(always(True))
    def will_skip(self, optimizer: Any) -> bool:
        return compat.scaler_will_skip(self.scaler, optimizer)

    @or_else(Scaler.let_it_look)
    def forgo(self, optimizer: Any, *, backs_off: bool) -> None:
        compat.record_step(self.scaler, optimizer, found_inf=backs_off)

    def start_afresh(self) -> None:
        compat.forget_step(self.scaler)


class TorchKit(Kit):
    name, wrapped_child = "torch", compat.COMPILED_CHILD
    children_of = staticmethod(compat.children_of)
    parameters_of = staticmethod(compat.parameters_of)
    buffers_of = may_have_buffers = staticmethod(compat.buffers_of)
    statistics = "running_mean", "running_var"
    tensor, model, optimizer = torch.Tensor, torch.nn.Module, torch.optim.Optimizer
    scaler, scaler_adapter = torch.amp.GradScaler, TorchScaler
    steps, clears, model_clears = ("step",), ("zero_grad",), "zero_grad"

    def bare(self, model: Any) -> Any:
        if isinstance(model, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)):
            return self.bare(model.module)
        inner = compat.children_of(model).get(self.wrapped_child)
        return model if inner is None else self.bare(inner)

    def bundle(self, models: Mapping[str, Any]) -> Any:
        return compat.bundle(models)

    def on_output(self, module: Any, hook: Callable[[Any], None]) -> Undo:
        def heard(_: Any, __: Any, output: Any) -> None:
            if not torch.compiler.is_compiling():
                hook(output)

        if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
            return lambda: None
        remove: Undo = module.register_forward_hook(heard).remove
        return remove

    def require_support(self, model: Any) -> None:
        if compat.is_joined(model):
            raise RuntimeError(
                "a Guard cannot be used under Join: a rank that has run out of batches would "
                "take no part in its checks. Give each rank the same number of batches"
            )

    def is_compiled(self, model: Any) -> bool:
        return any(compat.is_compiled(module) for _, module in self.modules(model))

    def set_training(self, module: Any, training: bool) -> None:
        module.train(training)

    def has_values(self, tensor: Any) -> bool:
        return tensor is not None and not torch.nn.parameter.is_lazy(tensor)

    def nbytes(self, tensor: Any) -> int:
        return int(tensor.numel() * tensor.element_size())

    def version(self, tensor: Any) -> int:
        return 0 if tensor.is_inference() else int(compat.version_of(tensor))

    def copy(self, tensor: Any) -> Any:
        return tensor.detach().clone().requires_grad_() if tensor.requires_grad else tensor.clone()

    def write(self, tensor: Any, values: Any) -> None:
        # Through .data, which leaves the version alone: a graph that is still needed may hold it.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            is_dense = tensor.layout is torch.strided
            if not is_dense or (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
                tensor.data = values.detach().clone()
            elif all(step or n == 1 for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
                tensor.data.copy_(values)

    def from_numpy(self, values: NDArray[Any], device: str) -> Any:
        dtype = getattr(torch, values.dtype.name)
        if not values.size:
            return torch.empty(values.shape, dtype=dtype)
        tensor = torch.from_numpy(values.reshape(-1).view(np.uint8)).view(dtype)
        with contextlib.suppress(RuntimeError, AssertionError):  # The device may not be here.
            tensor = tensor.to(device)
        return tensor.reshape(values.shape)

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

    def divisors(self, optimizer: Any) -> list[Any]:
        states: list[Any] = [s for s in optimizer.state.values() if isinstance(s, dict)]
        keys = set().union(*states).intersection(_DIVISORS)
        return [state.get(key) for key in keys for state in states]

    def settings(self, optimizer: Any, parameter: Any) -> Settings:
        place = [id(each) for each in self.parameters(optimizer)].index(id(parameter))
        group, own = [(g, p) for g in _groups(optimizer) for p in g["params"]][place]
        rate, epsilon = group.get("lr"), group.get("eps")
        return Settings(
            0.0 if rate is None else float(rate),
            epsilon if isinstance(epsilon, float) else None,
            optimizer.state.get(own, {}),
        )

    def save(self, optimizer: Any) -> Undo:
        unique = {id(p): p for p in (*self.parameters(optimizer), *_updated(optimizer))}
        weights = [(p, p.detach().clone()) for p in unique.values()]
        state = {key: copy.deepcopy(value) for key, value in optimizer.state.items()}

        def undo() -> None:
            for parameter, values in weights:
                self.write(parameter, values)
            optimizer.state.clear()
            optimizer.state.update(state)

        return undo

    def zero_gradient(self, parameter: Any) -> None:
        if parameter.grad is not None:
            parameter.grad.detach().zero_() if not parameter.grad.is_sparse else _drop(parameter)

    @contextlib.contextmanager
    def replaying(self, parameters: Sequence[Any], guarded: Sequence[Any]) -> Iterator[None]:
        gradients = {id(p): (p, p.grad) for p in parameters}
        own = {id(each) for o in guarded for each in (o, getattr(o, "_optimizer", None))}

        def hold_back(optimizer: Any, *_: Any) -> None:
            """An optimizer that the guard was not given must not step twice."""
            if id(optimizer) not in own:
                for parameter in _updated(optimizer):
                    _drop(parameter)

        for parameter in parameters:
            _drop(parameter)
        try:
            with contextlib.ExitStack() as undo:
                undo.enter_context(optimizers.register_optimizer_step_pre_hook(hold_back))
                # These count calls, and may lie before the point that the replay stops at.
                events.hold_still(undo, torch.optim.lr_scheduler.LRScheduler, "step")
                if (
                    accelerate := sys.modules.get("accelerate")
                ) and accelerate.state.is_initialized():
                    events.hold_still(undo, accelerate.Accelerator, accelerate_compat.counter())
                yield
        finally:
            for parameter, gradient in gradients.values():
                parameter.grad = gradient

    def modes(self, parameters: Sequence[Any]) -> Context:
        return functools.partial(_in_modes, *_modes(), [(p, p.requires_grad) for p in parameters])

    def no_grad(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = torch.no_grad()
        return context

    def backstop(self, optimizer: Any, allows: Callable[[], bool]) -> AbstractContextManager[Any]:
        def before(*_: Any) -> None:
            if not allows():  # torch's optimizers pass over a parameter with no gradient.
                for parameter in self.parameters(optimizer):
                    _drop(parameter)

        return _PreHook(optimizer, before)

    def dropped(self, optimizer: Any) -> None:
        compat.note_step(optimizer)

    def fingerprint(self, loss: Any) -> Hashable:
        """The graph's nodes, and what is amiss in the tensors that they have saved."""
        waiting, seen, found = [loss.grad_fn], {None}, []
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += [following for following, _ in node.next_functions]
                saved = compat.saved_tensors(node)
                found.append((node.name(), *(_amiss(node.name(), each) for each in saved)))
        # A compiled function is one node, whatever went wrong inside it.
        return None if any("Compiled" in str(each[0]) for each in found) else hash(tuple(found))

    def uncompiled(self, function: F, *, recursive: bool = True) -> F:
        disabled: F = torch.compiler.disable(function, recursive=recursive)
        return disabled

    def random_state(self) -> Any:
        state = {"cpu": torch.default_generator.get_state()}
        if (module := _started_accelerator()) is not None:
            state["accelerator"] = module.get_rng_state()
        return state

    def set_random_state(self, state: Any) -> None:
        torch.set_rng_state(state["cpu"])
        if "accelerator" in state and torch.accelerator.is_available():
            torch.get_device_module().set_rng_state(state["accelerator"])


class _PreHook:
    def __init__(self, optimizer: Any, hook: Any) -> None:
        self._optimizer, self._hook = optimizer, hook

    def __enter__(self) -> None:
        self._handle = self._optimizer.register_step_pre_hook(self._hook)

    def __exit__(self, *_: object) -> None:
        self._handle.remove()


def _groups(optimizer: Any) -> Any:
    """Asking a MasterWeights for its groups would make it copy the gradients."""
    return (
        optimizer._optimizer if isinstance(optimizer, MasterWeights) else optimizer
    ).param_groups


def _updated(optimizer: Any) -> list[Any]:
    return [parameter for group in _groups(optimizer) for parameter in group["params"]]


def _drop(parameter: Any) -> None:
    parameter.grad = None


def _amiss(node: str, tensor: Any) -> Hashable:
    """A sum of losses saves nothing, so each term must show by itself whether it is the bad one."""
    if tensor is None or not _HAS_A_DOMAIN.match(node):
        return is_bad(tensor)
    return tuple(
        (s.first_bad is not None, s.num_zero > 0, (s.min or 0) < 0, largest(s) >= 1)[
            : 2 if _DIVIDES.match(node) else 4 if node.startswith("A") else 3
        ]
        for s in scan([tensor]).values()
    )


def _started_accelerator() -> Any:
    """Asking for a GPU's random state would otherwise start it."""
    module = compat.accelerator() and sys.modules.get(f"torch.{compat.accelerator()}")
    return module if module and getattr(module, "is_initialized", lambda: True)() else None


def _modes() -> tuple[bool, list[tuple[str, bool, Any]]]:
    devices = filter(None, ("cpu", compat.accelerator()))
    casts = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices]
    return torch.is_grad_enabled(), casts


@contextlib.contextmanager
def _in_modes(
    gradients: bool, casts: list[tuple[str, bool, Any]], needs: list[tuple[Any, bool]]
) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(gradients))
        for device, is_on, dtype in casts:
            if is_on or torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, dtype, is_on))
        for parameter, needed in needs:
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(needed)
        yield


def _backward(backward: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if compat.running_pass() == -1:  # Reentrant checkpointing has passes of its own.
        given = tensors if isinstance(tensors, (list, tuple)) else [tensors]
        events.backward([x for x in given if isinstance(x, torch.Tensor) and x.numel() == 1])
    return backward(tensors, *args, **kwargs)


KIT = TorchKit()
KIT.ears = events.Ears(KIT, torch.autograd, _backward, ("step",))
