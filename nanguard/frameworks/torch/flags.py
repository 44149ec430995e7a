"""Verdicts as torch tensors, for a guard, a scaler or an optimizer that does not wait."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...base.patching import Undo
from ...base.ranks import Ranks, highest
from ...checks import start_check
from ...devices.protocol import Verdict
from ...devices.verdicts import any_of, parts_of
from ...training.allowances import Allowance
from ...training.flags import Flag, Flags
from ...training.gauges import WIDTH
from . import compat, hooks, memory, sizes
from .master_weights import MasterWeights
from .operators import FLOATS, Peaks, unseen


def flag_of(verdict: Verdict, device: Any) -> Flag:
    with unseen():
        parts = [_flag_of_part(part) for part in parts_of(verdict)]
        flags = [part.to(device) for part in parts if not isinstance(part, bool)]
        if (is_set := any(part is True for part in parts)) or not flags:
            return torch.full((), is_set, dtype=torch.bool, device=device)
        return functools.reduce(operator.or_, flags)


def _flag_of_part(verdict: Any) -> Any:
    if isinstance(verdict, torch.Tensor) and not verdict.is_cpu:
        return verdict
    if isinstance(verdict, Peaks):
        return ~verdict.values.isfinite().all()
    if hasattr(verdict, "write_to"):
        number = torch.empty((), dtype=torch.int32, device=verdict.device)
        if verdict.write_to(memory.dense(number)):
            return number != 0
    return bool(verdict)


class Reading:
    """A tensor's values, on their way to the host."""

    def __init__(self, tensor: Any) -> None:
        self._event = None
        module = None if tensor.is_cpu else getattr(torch, tensor.device.type, None)
        with unseen():
            if module is None or not hasattr(module, "current_stream"):
                self._values = tensor.clone()
            else:  # To read it later would wait for all that is queued by then.
                self._values = tensor.to("cpu", non_blocking=True)
                self._event = module.current_stream(tensor.device).record_event()

    def __call__(self) -> Any:
        if self._event is not None:
            self._event.synchronize()
        with unseen():
            self._values = self._values.cpu()
            return self._values.tolist()


class TorchFlags(Flags):
    def of(self, verdict: Verdict, near: Any) -> Flag:
        return flag_of(verdict, near.device)

    def exceeds(self, tensor: Any, allowance: Allowance) -> Verdict:
        tensors = [tensor] if allowance.before is None else [tensor, allowance.before]
        if not all(_is_plain(x) and not x.is_cpu and x.dtype in FLOATS for x in tensors):
            return allowance.is_exceeded_by(tensor)
        with unseen():
            counts, *earlier = map(_counts, tensors)
            is_bad = [count > most for count, most in zip(counts, allowance.most, strict=True)]
            for before in earlier:
                is_bad += map(operator.gt, counts, before)
            flag = functools.reduce(operator.or_, is_bad)
            (_, inf, negative_inf), numel = counts, tensor.numel()
            excuses = allowance.excuses(tensor.shape, numel)
            if excuses.mask:
                flag &= (negative_inf == numel) | (negative_inf + (tensor == 0).sum() != numel)
            if excuses.all_inf:
                flag &= inf != numel
            if excuses.all_negative_inf:
                flag &= negative_inf != numel
            verdict: Verdict = flag
            return verdict

    def on_any_rank(self, flags: Sequence[Flag], group: Any) -> Sequence[Flag]:
        with unseen():
            return list(highest(torch.stack(list(flags)).int(), group).bool())

    def peak(self, tensor: Any) -> Any:
        if not _is_plain(tensor):
            return 0.0
        memory.dense(tensor)  # It raises if the memory has been freed.
        with unseen():
            return sizes.peaks([tensor], tensor.device, _odd_peak)[0]

    def gauge(
        self, verdict: Verdict, numbers: Sequence[Any], tensors: list[Any], near: Any, ranks: Ranks
    ) -> Any:
        with unseen():
            peaks = sizes.peaks(tensors, device := near.device, _odd_peak)
            head = [flag_of(any_of([verdict, ~peaks.isfinite().all()]), device), *numbers]
            vector = torch.stack([sizes.as_float(each, device) for each in head])
            if not ranks.are_several():
                return torch.cat([vector, peaks])
            padded = torch.cat([peaks, peaks.new_zeros(WIDTH - len(peaks) % WIDTH)])
            vector = torch.cat([vector, padded.view(-1, WIDTH).amax(0)])
            return highest(vector.nan_to_num(math.inf, math.inf, -math.inf), ranks.group)

    def fetch(self, values: Sequence[Any]) -> Callable[[], list[float]]:
        with unseen():
            device = next((each.device for each in values if not each.is_cpu), "cpu")
            return Reading(
                torch.cat([each.to(device, torch.float32).reshape(-1) for each in values])
            )

    def require_skipping(self, optimizer: Any) -> None:
        if not compat.takes_found_inf(inner := _stepper(optimizer)):
            raise ValueError(
                "sync=False needs an optimizer that can skip an update by itself, and this "
                f"{type(inner).__name__} is not fused. Make torch's Adam, AdamW, SGD or Adagrad "
                'with fused=True (in transformers, optim="adamw_torch_fused"), or leave sync=True. '
                "Loading the state of an optimizer that was not fused turns that setting off"
            )

    def skip_if(
        self, undo: Undo, flag: Flag, optimizer: Any, scaler: Any, stepped: Callable[[], None]
    ) -> Callable[[], None]:
        inner = _stepper(optimizer)
        state, known, made = inner.state, len(inner.state), dict[Any, Any]()
        is_scalers = scaler is not None and inner is optimizer  # It sets its own, and deletes it.

        def hand_over(*_: Any) -> None:
            """It must be exactly 0 or 1, since Adam takes it off its count of steps."""
            own: Any = inner.found_inf if is_scalers else 0
            verdict = any_of([flag, own.reshape(()) != 0 if torch.is_tensor(own) else bool(own)])
            inner.found_inf = flag_of(verdict, flag.device).float()

        def after_step(*_: Any) -> None:
            """A skipped step still makes a weight's first state. SGD's is uninitialised memory."""
            if inner.state is state and len(state) > known and not made:
                made.update(itertools.islice(state.items(), known, None))
                for own in made.values():
                    if (momentum := own.get("momentum_buffer")) is not None:
                        momentum.masked_fill_(flag.to(momentum.device), 0)
            if not is_scalers:
                vars(inner).pop("found_inf", None)
            stepped()

        hooks.on_step(undo, inner.register_step_post_hook, "after skip", after_step)
        if is_scalers:
            hooks.on_step(undo, inner.register_step_pre_hook, "skip", hand_over)
        else:
            undo.add(vars(inner).pop, "found_inf", None)
            hand_over()
        return functools.partial(_forget_state, state, made)

    def put_back_if(self, flag: Flag, buffer: tuple[Any, str, Any], values: Any) -> bool:
        module, key, tensor = buffer
        now: Any = getattr(module, key, None)
        if not (_is_plain(now) and _is_plain(values)) or _layout(now) != _layout(values):
            return False
        if now.is_cpu != flag.is_cpu or now.requires_grad:
            return False
        if now is not tensor and compat.base_of(now) is not None:  # A copy would be no view.
            return False
        with unseen(), torch.inference_mode(now.is_inference()), contextlib.suppress(RuntimeError):
            flag = flag.to(now.device)
            if now is tensor:  # Through .data, which leaves the version alone.
                torch.where(flag, values.detach(), now.data, out=now.data)
            else:  # The program may hold the new one for other ends.
                setattr(module, key, torch.where(flag, values.detach(), now))
            return True
        return False


def _odd_peak(tensor: Any, device: Any) -> Any:
    """Of one that has no operators of its own, only the verdict is known."""
    return torch.where(flag_of(start_check([tensor]), device), math.inf, 0.0)


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_meta)


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _counts(tensor: Any) -> list[Any]:
    return [each.sum() for each in (tensor.isnan(), tensor == math.inf, tensor == -math.inf)]


def _stepper(optimizer: Any) -> Any:
    return optimizer._optimizer if isinstance(optimizer, MasterWeights) else optimizer


def _forget_state(state: dict[Any, Any], made: dict[Any, Any]) -> None:
    for parameter, own in made.items():
        if state.get(parameter) is own:
            del state[parameter]
