"""Paddle's models, optimizers and scalers, for the tracer and the guard."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle

from ...base import patching
from ...base.patching import Undo
from ...base.private import always
from ...training import events
from ...training.adapter import Settings, TrainingAdapter
from ...training.scalers import ScalerAdapter, or_else
from . import compat, hooks
from .adapter import optimizer_parameters

_NOT_LEARNED = (*compat.STATISTICS, "weight_u", "weight_v")  # Paddle keeps them as parameters.


class PaddleScaler(ScalerAdapter):
    def is_on(self) -> bool:
        return bool(self.scaler.is_enable())

    def scale(self) -> float:
        return compat.loss_scale(self.scaler)

    def is_at_floor(self) -> bool:
        return self.scale() < 1 or not self.scaler.is_use_dynamic_loss_scaling()

    @or_else(always(True))
    def will_skip(self, optimizer: Any) -> bool:
        return compat.scaler_will_skip(self.scaler, optimizer)

    @or_else(ScalerAdapter.let_it_look)
    def forgo(self, optimizer: Any, *, backs_off: bool) -> None:
        compat.set_scaler_verdict(self.scaler, backs_off)
        self.start_afresh()

    @or_else(always(math.nan))
    def divisor(self, optimizer: Any, *, is_raw: bool) -> Any:
        return 1.0 if compat.has_unscaled(self.scaler, optimizer) else self.scale()

    def start_afresh(self) -> None:
        compat.forget_step(self.scaler)


class PaddleTraining(TrainingAdapter):
    name, statistics = "paddle", compat.STATISTICS
    children_of = staticmethod(compat.children_of)
    parameters_of = staticmethod(compat.parameters_of)
    buffers_of = staticmethod(compat.buffers_of)
    tensor, model, optimizer = paddle.Tensor, paddle.nn.Layer, paddle.optimizer.Optimizer
    scaler, scaler_adapter = paddle.amp.AmpScaler, PaddleScaler
    scheduler = paddle.optimizer.lr.LRScheduler
    parameter, gradient = compat.Parameter, staticmethod(operator.attrgetter("grad"))
    steps, optimizer_clears, model_clears = ("step", "minimize"), "clear_grad", "clear_gradients"
    may_have_buffers = staticmethod(lambda x: compat.buffers_of(x) or compat.parameters_of(x))

    def backward_hooks(self) -> list[tuple[Any, str, Any]]:
        return [(paddle.Tensor, "backward", hooks.backward)]

    def hook_updates(self, undo: Undo) -> None:
        for cls in patching.definers(self.optimizer, "step"):
            events.hook(undo, self, cls, "step", hooks.step)

    def hook_modules(self, undo: Undo) -> None:
        events.hook(undo, self, self.model, "__call__", hooks.call)

    def hook_optimizers(self, undo: Undo) -> None:
        hooked: set[type] = set()

        def hook_steps() -> None:
            for cls in patching.family(self.optimizer).keys() - hooked:
                hooked.add(cls)
                for name in vars(cls).keys() & self.steps:
                    events.hook(undo, self, cls, name, hooks.first_step, name)

        def made(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            hook_steps()  # Its class may be new.
            events.optimizer_made(optimizer)

        hook_steps()
        for cls in self.optimizer, paddle.optimizer.AdamW:  # Which does not call its base's.
            events.hook(undo, self, cls, "__init__", made)

    def buffers(self, module: Any) -> list[tuple[str, Any]]:
        held = compat.parameters_of(module)
        statistics = [(key, held[key]) for key in _NOT_LEARNED if key in held]
        own = [(key, x) for key, x in statistics if self.has_values(x) and x.stop_gradient]
        return [*super().buffers(module), *own]

    def bare(self, model: Any) -> Any:
        return next(model.children()) if isinstance(model, paddle.DataParallel) else model

    def bundle(self, models: Mapping[str, Any]) -> Any:
        bundle = paddle.nn.Layer()
        for name, model in models.items():
            bundle.add_sublayer(name, model)
        return bundle

    def on_output(self, undo: Undo, module: Any, hook: Callable[[Any], None]) -> None:
        def heard(_: Any, __: Any, output: Any) -> None:
            if paddle.in_dynamic_mode():
                hook(output)

        undo.register(module.register_forward_post_hook, heard)

    def set_training(self, module: Any, training: bool) -> None:
        module.train() if training else module.eval()

    def has_values(self, tensor: Any) -> bool:
        return tensor is not None and bool(compat.is_initialized(tensor))

    def is_on_host(self, tensor: Any) -> bool:
        return bool(tensor.place.is_cpu_place())

    def nbytes(self, tensor: Any) -> int:
        return int(tensor.size * tensor.element_size())

    def version(self, tensor: Any) -> int:
        return int(tensor.inplace_version)

    def copy(self, tensor: Any) -> Any:
        result = tensor.detach().clone()
        result.stop_gradient = tensor.stop_gradient
        return result

    def needs_gradient(self, tensor: Any) -> bool:
        return not tensor.stop_gradient

    def is_float(self, tensor: Any) -> bool:
        return bool(tensor.is_floating_point())

    def detached(self, tensor: Any) -> Any:
        result = tensor.detach()
        result.stop_gradient = tensor.stop_gradient
        return result

    def number(self, tensor: Any) -> Any:
        return float(tensor.item()) if self.is_on_host(tensor) else math.nan

    def to_host(self, tensor: Any, into: Any = None) -> Any:
        if into is not None and (into.shape, into.dtype) == (tensor.shape, tensor.dtype):
            into.copy_(tensor.detach(), True)
            return into
        return tensor.detach().clone() if self.is_on_host(tensor) else tensor.detach().cpu()

    def write(self, tensor: Any, values: Any) -> None:
        compat.write(tensor, values)

    def parameters(self, optimizer: Any) -> list[Any]:
        return [parameter for _, parameter in optimizer_parameters(optimizer)]

    def divisors(self, optimizer: Any) -> list[Any]:
        state = compat.accumulators_of(optimizer)
        return [tensor for key in compat.DIVISORS for tensor in state.get(key, {}).values()]

    def settings(self, optimizer: Any, parameter: Any) -> Settings:
        name = compat.masters_of(optimizer).get(parameter.name, parameter).name
        state = {
            key: own[name] for key, own in compat.accumulators_of(optimizer).items() if name in own
        }
        epsilon = compat.epsilon_of(optimizer)
        return Settings(optimizer.get_lr(), epsilon if isinstance(epsilon, float) else None, state)

    def updated(self, optimizer: Any) -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
        masters = compat.masters_of(optimizer)
        for key, parameter in optimizer_parameters(optimizer):
            state = self.settings(optimizer, parameter).state
            yield key, parameter, {**state, "master": masters[key]} if key in masters else state

    def save(self, optimizer: Any) -> Callable[[], None]:
        tensors, rearrange = self.held(optimizer)
        copies = [(tensor, self.copy(tensor)) for tensor in tensors]

        def restore() -> None:
            for tensor, values in copies:
                self.write(tensor, values)
            rearrange()

        return restore

    def held(self, optimizer: Any) -> tuple[list[Any], Callable[[], None]]:
        state = {key: dict(own) for key, own in compat.accumulators_of(optimizer).items()}
        masters, made = dict(compat.masters_of(optimizer)), set(compat.names_with_state(optimizer))
        tensors = [*self.parameters(optimizer), *masters.values()]
        tensors += [tensor for own in state.values() for tensor in own.values()]

        def rearrange() -> None:
            for held_by, earlier in (
                (compat.accumulators_of, {key: copy.copy(own) for key, own in state.items()}),
                (compat.masters_of, masters),
                (compat.names_with_state, made),
            ):
                held_by(optimizer).clear()
                held_by(optimizer).update(earlier)

        return tensors, rearrange

    def rates(self, optimizer: Any) -> tuple[float, ...]:
        return (float(optimizer.get_lr()),)

    def clips(self, optimizer: Any) -> bool:
        return compat.clipper_of(optimizer) is not None

    def cap_rates(self, optimizer: Any, caps: Sequence[float]) -> None:
        if (rate := min(max(optimizer.get_lr(), 0.0), caps[0])) == optimizer.get_lr():
            return
        if isinstance(schedule := compat.rate_of(optimizer), paddle.optimizer.lr.LRScheduler):
            schedule.last_lr = rate
        else:
            optimizer.set_lr(rate)

    def zero_gradient(self, parameter: Any) -> None:
        parameter.clear_gradient(True)

    def drop_gradient(self, parameter: Any) -> None:
        parameter.clear_gradient(False)

    def modes(self, parameters: Sequence[Any]) -> Callable[[Undo], None]:
        is_on = paddle.is_grad_enabled()
        return lambda undo: undo.enter(paddle.set_grad_enabled(is_on))

    def prepare_replay(self, undo: Undo, parameters: Sequence[Any]) -> None:
        for parameter in parameters:
            if parameter.grad is None:
                undo.add(self.drop_gradient, parameter)
            elif parameter.grad.is_dense():  # A sparse one cannot be assigned, so it is replaced.
                undo.add(setattr, parameter, "grad", parameter.grad.clone())
            self.zero_gradient(parameter)
        events.mute_in_replays(undo, self, self.scheduler, "step")

    def records_gradients(self) -> bool:
        return bool(paddle.is_grad_enabled())

    def backward_from(self, outputs: Sequence[Any]) -> None:
        paddle.add_n([each.astype("float32").mean() for each in outputs]).backward()

    def only_distributes(self, module: Any) -> bool:
        return isinstance(module, paddle.DataParallel)

    def no_grad(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = paddle.no_grad()
        return context

    def random_state(self) -> Any:
        devices = {"cpu", paddle.get_device().partition(":")[0]}
        return {
            device: [_packed(*state.__getstate__()) for state in paddle.get_rng_state(device)]
            for device in devices
        }

    def set_random_state(self, state: Any) -> None:
        for device in {"cpu", paddle.get_device().partition(":")[0]} & state.keys():
            cls = type(paddle.get_rng_state(device)[0])
            paddle.set_rng_state([_generator_state(cls, *each) for each in state[device]], device)


def _packed(device: int, seed: int, offset: int, engine: list[int]) -> tuple[int, int, int, str]:
    return device, seed, offset, bytes(engine).decode()


def _generator_state(cls: Any, device: int, seed: int, offset: int, engine: str) -> Any:
    state = cls.__new__(cls)
    state.__setstate__((device, seed, offset, list(engine.encode())))
    return state


TRAINING = PaddleTraining()
