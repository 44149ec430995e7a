"""The state of a step that changes models and optimizers in place, and what in it is bad."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..base.errors import UnreadableError
from ..base.patching import Undo
from ..base.ranks import Ranks
from ..devices.protocol import Verdict
from ..devices.verdicts import any_of, parts_of
from ..tensors import deliberate, nest
from ..tensors.adapter import Role
from . import adapter as adapters
from . import discovery, gauges
from .adapter import TrainingAdapter
from .allowances import Allowance, counts
from .gauges import Number, Sizes
from .recording import Recording
from .state import Damage, TrainState
from .values import Named, bad_tally, is_bad, peaks
from .whole_state import WholeState

_LARGEST_WATCHED = 1 << 28


class Slot(NamedTuple):
    """A buffer, with its module and its name there."""

    module: Any
    key: str
    tensor: Any

    def identity(self) -> Hashable:
        """Moving a model to another device replaces its buffers."""
        return id(self.module), self.key


class Snapshot(NamedTuple):
    buffers: list[tuple[Slot, Any]]
    """Each with a copy of its values."""
    optimizers: dict[int, Callable[[], None]]
    """Copying weights is costly, so each is there only if ``include`` was called for it."""


class ModelState(TrainState[Snapshot]):
    adapter: TrainingAdapter

    def __init__(self, model: Any, optimizer: Any) -> None:
        """Each may be several, in a list or a dict."""
        models, given = several(model), list(several(optimizer).values())
        found = {_adapter_of(each, "model") for each in models.values()}
        found |= {_adapter_of(each, "optimizer") for each in given}
        if len(found) > 1:
            raise TypeError("the models and the optimizers must be of one framework")
        self.adapter = adapter = found.pop()
        bare = {name: adapter.bare(each) for name, each in models.items()}
        self.model = bare[""] if list(bare) == [""] else adapter.bundle(bare) if bare else None
        if bare and list(bare) != [""]:
            discovery.bundles[id(self.model)] = self.model
        self.optimizers = list({id(o): o for o in map(adapter.inner, given)}.values())
        self.is_compiled = any(map(adapter.is_compiled, models.values()))
        self.given = list(models.values())
        self._modules: list[Any] = []
        self._children: list[Any] | None = None

        slots = [slot for slot in self._slots() if not self._is_statistic(slot)]
        buffers = [(slot, tally) for slot in slots if (tally := bad_tally(slot.tensor))]
        parameters = self.all_parameters()
        weights = {} if self.are_finite(parameters) else {id(p): counts(p) for p in parameters}
        self._had_nan = {key for key, (nan, *_) in weights.items() if nan}
        self._allowed: dict[Hashable, Allowance] = {
            **{key: Allowance(most=(0, *own[1:])) for key, own in weights.items() if any(own)},
            **{s.identity(): Allowance(s.key, Role.BUFFER, counts(s.tensor)) for s, _ in buffers},
        }
        """These are judged one by one, and all others in one check. No weight may hold NaN."""
        self._constants = {
            slot.identity()
            for slot, tally in buffers
            if not deliberate.excuse(slot.key, (), tally, Role.BUFFER)
        }
        self._unwritten: dict[Hashable, tuple[Any, int]] | None = None

    def snapshot(self, recording: Recording | None = None) -> Snapshot:
        for model in self.given if self.optimizers else ():
            self.adapter.require_support(model)
        copies = []
        for slot in self._slots():
            copies.append((slot, self.adapter.copy(slot.tensor)))
        # Once a buffer has been set, a step that spoils it is at fault. Between steps, the program
        # may unset it again.
        for slot, copy in copies if self._constants else ():
            if (key := slot.identity()) in self._constants:
                self._allowed[key] = self._allowed[key]._replace(before=copy)
        return Snapshot(copies, {})

    def include(self, snapshot: Snapshot, optimizer: Any) -> None:
        """Adds its weights and its state, as they are now."""
        snapshot.optimizers[id(optimizer)] = self.adapter.save(optimizer)

    def restore(self, snapshot: Snapshot, result: Any = None) -> tuple[Any, bool]:
        self._write(snapshot.buffers)
        for restore in snapshot.optimizers.values():
            restore()
        return result, bool(self.optimizers)

    def damage(self, snapshot: Snapshot) -> Damage:
        """Bad weights that the snapshot has good copies of are put back, as after SAM's ascent."""
        if (bad := self.bad_parameters(self.all_parameters())) and snapshot.optimizers:
            self.restore(snapshot._replace(buffers=[]))
            bad = self.bad_parameters(bad)
        names = self.names()
        weights = {names[id(p)]: p for p in bad}
        copies = [slot._replace(tensor=copy) for slot, copy in snapshot.buffers]
        return Damage([*weights, *self._bad_among(copies)], weights)

    def rewind(self, undo: Undo, snapshot: Snapshot) -> None:
        """The weights stay as they are: they are what the fault met."""
        undo.add(self._write, [(slot, self.adapter.copy(slot.tensor)) for slot in self._slots()])
        self.adapter.prepare_replay(undo, self.all_parameters())
        for optimizer in self.optimizers:
            self.adapter.set_aside(undo, optimizer)
        self._write(snapshot.buffers)

    def modules(self) -> Iterable[tuple[str, Any]]:
        return () if self.model is None else self.adapter.modules(self.model)

    def parameters(self, optimizers: Sequence[Any]) -> list[Any]:
        found = []
        for optimizer in optimizers:
            found += self.adapter.parameters(optimizer)
        return found

    def all_parameters(self) -> list[Any]:
        own = [p for _, each in self.modules() for p in self.adapter.parameters_of(each).values()]
        unique = {id(p): p for p in (*own, *self.parameters(self.optimizers))}
        for slot in self._slots():
            unique.pop(id(slot.tensor), None)
        return list(filter(self.adapter.has_values, unique.values()))

    def names(self) -> dict[int, str]:
        """Of the parameters, by ``id``."""
        names: dict[int, str] = {}
        for path, module in self.modules():
            for key, parameter in self.adapter.parameters_of(module).items():
                names.setdefault(id(parameter), nest.join(path, key))
        for number, parameter in enumerate(self.parameters(self.optimizers)):
            names.setdefault(id(parameter), f"parameter {number}")
        return names

    def tensors_by_name(self) -> Named:
        """Weights and buffers. A tied weight is there under its first name."""
        named = self.adapter.named_tensors(self.model) if self.model is not None else ()
        unique = {id(x): (n, x) for n, x in reversed(list(named)) if self.adapter.has_values(x)}
        return dict(reversed(unique.values()))

    def weights_by_name(self) -> Named:
        return {} if self.model is None else weights_of(self.model)

    def load(self, saved: Named) -> None:
        for name, tensor in self.tensors_by_name().items():
            self.adapter.from_host(tensor, saved[name])

    def gradients(self, optimizers: Sequence[Any]) -> Named:
        names = self.names()
        found = ((names[id(p)], self.adapter.gradient(p)) for p in self.parameters(optimizers))
        return {f"{name}.grad": gradient for name, gradient in found if gradient is not None}

    def has_bad_gradients(self, optimizers: Sequence[Any]) -> bool:
        return not self.are_finite(list(map(self.adapter.gradient, self.parameters(optimizers))))

    def zero_gradients(self, optimizers: Sequence[Any] = ()) -> None:
        """By default, of all."""
        for parameter in self.parameters(optimizers or self.optimizers):
            self.adapter.zero_gradient(parameter)

    def bad_buffers(self) -> Named:
        return self._bad_among(self._slots())

    def bad_parameters(self, parameters: Sequence[Any]) -> list[Any]:
        allowed = self._allowed
        if self.are_finite([p for p in parameters if id(p) not in allowed]):
            parameters = [p for p in parameters if id(p) in allowed]
        return [p for p in parameters if allowed.get(id(p), Allowance()).is_exceeded_by(p)]

    def screen(self, losses: list[Any], optimizers: Sequence[Any], *, buffers: bool) -> Verdict:
        """Before an update. It may suspect a new mask, unless ``expect_masks`` was called."""
        tensors = [*losses, *map(self.adapter.gradient, self.parameters(optimizers))]
        slots = self._slots() if buffers else ()
        own = [(s.identity(), s.tensor) for s in slots if self.adapter.may_be_bad(s.tensor)]
        return self._start_judging(tensors, own) if tensors or own else False

    def weights_of(self, optimizer: Any) -> tuple[list[Any], Verdict]:
        """Those that must be finite, and the verdict on all else that ``check_update`` checks."""
        parameters, state = self.adapter.parameters(optimizer), self.adapter.divisors(optimizer)
        if not self._allowed:
            return parameters, self.start_check(state) if state else False
        apart = [(id(p), p) for p in parameters if id(p) in self._allowed]
        plain = [None if id(p) in self._allowed else p for p in parameters] if apart else parameters
        return plain, self._start_judging(state, apart) if state or apart else False

    def gauge(
        self, verdict: Verdict, numbers: Sequence[Number], tensors: list[Any], ranks: Ranks
    ) -> Sizes:
        """With one wait and one vote. ``None`` among the tensors has the size 0."""
        flags, near = self.adapter.flags, self.near()[0]
        if flags is not None and not self.adapter.is_on_host(near):
            vector = flags.gauge(verdict, numbers, tensors, near, ranks)
            return Sizes.of(flags.fetch([vector])(), len(numbers))
        given = [each for each in tensors if each is not None]
        sizes = self.peaks(given) if given else []
        if len(given) < len(tensors):
            own = iter(sizes)
            sizes = [0.0 if each is None else next(own) for each in tensors]
        return gauges.on_host(verdict, numbers, sizes, ranks)

    def size_of(self, tensor: Any) -> Number:
        """Of an argument, or 0 if that would cost a wait or a long read."""
        adapter = self.adapter
        if not isinstance(tensor, adapter.tensor) or adapter.nbytes(tensor) > _LARGEST_WATCHED:
            return 0.0
        with contextlib.suppress(UnreadableError):
            if adapter.is_on_host(tensor):
                return peaks([tensor])[0]
            return adapter.flags.peak(tensor) if adapter.flags else 0.0
        return 0.0

    def has_state(self) -> bool:
        """A lazy module's weights have no values before its first call."""
        parameters = self.parameters(self.optimizers)
        return bool(parameters) and all(map(self.adapter.has_values, parameters))

    def outline(self) -> object:
        count = 0
        for optimizer in self.optimizers:
            count += self.adapter.count_parameters(optimizer)
        return count

    def size(self) -> int:
        return sum(map(self.adapter.nbytes, self._whole().tensors))

    def reserve(self, copies: list[Any]) -> None:
        copies += map(self.adapter.to_host, self._whole().tensors[len(copies) :])

    def keep(self, copies: list[Any]) -> Callable[[], Any]:
        return self._whole().copy_into(copies)

    def cap_rates(self, number: int, rates: Sequence[float]) -> None:
        self.adapter.cap_rates(self.optimizers[number], rates)

    def layers(self, number: int) -> list[str]:
        names = self.names()
        own = (names[id(p)] for p in self.adapter.parameters(self.optimizers[number]))
        return [name.rpartition(".")[0] or name for name in own]

    def _whole(self) -> WholeState:
        return WholeState(self.adapter, self.optimizers, self._slots())

    def expect_masks(self) -> None:
        """Any buffer that has been written since this was first called may have become one."""
        adapter, known, unwritten = self.adapter, self._unwritten, {}
        for slot in self._slots():
            if slot.key not in adapter.statistics and adapter.may_be_bad(slot.tensor):
                key, version = slot.identity(), adapter.version(slot.tensor)
                tensor, earlier = (
                    (slot.tensor, version) if known is None else known.get(key, (0, 0))
                )
                if tensor is slot.tensor and earlier == version:
                    unwritten[key] = tensor, version
                else:
                    self._allowed.setdefault(key, Allowance(slot.key, Role.BUFFER))
        self._unwritten = unwritten

    def check_update(self, optimizer: Any) -> Verdict:
        """Of its weights, and the state in which an Inf would stop them from learning."""
        parameters, state = self.adapter.parameters(optimizer), self.adapter.divisors(optimizer)
        if not self._allowed:
            return self.start_check(parameters + state)
        return self._start_judging(state, [(id(p), p) for p in parameters])

    def on_any_rank(self, verdict: Verdict, ranks: Ranks) -> bool:
        """With one wait, however many checks the verdict is of."""
        flags, are_several = self.adapter.flags, ranks.are_several()
        if not are_several and (type(verdict) is bool or len(list(parts_of(verdict))) == 1):
            return bool(verdict)
        if flags is None or self.adapter.is_on_host(near := self.near()[0]):
            return ranks.any(bool(verdict))
        flag = flags.of(verdict, near)
        return bool(flags.on_any_rank([flag], ranks.group)[0] if are_several else flag)

    def near(self) -> list[Any]:
        """The weights, for the sake of their device."""
        return self.parameters(self.optimizers) or self.all_parameters()

    def buffer_stamps(self) -> dict[Hashable, Hashable]:
        """One changes when its buffer is replaced, or is written by the usual means."""
        return {s.identity(): (id(s.tensor), self.adapter.version(s.tensor)) for s in self._slots()}

    def why_no_late_replay(self, *, amid_gathering: bool) -> str:
        modules = [module for model in self.given for _, module in self.adapter.modules(model)]
        return self.adapter.hidden_gradients(modules, amid_gathering=amid_gathering)

    def training_modes(self) -> list[tuple[Any, bool]]:
        """Of the modules, as they were when they were last walked."""
        return [(module, module.training) for module in self._modules]

    def enter_training_modes(self, undo: Undo, modes: list[tuple[Any, bool]]) -> None:
        for module, training in modes:
            if module.training != training:
                undo.add(setattr, module, "training", module.training)
                module.training = training

    def had_nan(self, parameter: Any) -> bool:
        """When this object was made."""
        return id(parameter) in self._had_nan

    def constants(self) -> list[str]:
        """The buffers that were not finite at the start, other than those plainly meant to be."""
        return list(self._named([s for s in self._slots() if s.identity() in self._constants]))

    def _slots(self) -> list[Slot]:
        """It is run at each step, so the model is walked again only if its modules have changed."""
        adapter = self.adapter
        if [*map(adapter.children_of, self._modules)] != self._children:
            self._modules, none = [module for _, module in self.modules()], dict[str, Any]()
            self._children = [dict(adapter.children_of(each)) or none for each in self._modules]
        slots = []
        for module in filter(adapter.may_have_buffers, self._modules):
            for key, tensor in adapter.buffers(module):
                slots.append(Slot(module, key, tensor))
        return slots

    def _write(self, buffers: list[tuple[Slot, Any]]) -> None:
        for slot, values in buffers:
            if getattr(slot.module, slot.key, None) is not slot.tensor:
                setattr(slot.module, slot.key, slot.tensor)
            self.adapter.write(slot.tensor, values)

    def _start_judging(self, plain: list[Any], keyed: Sequence[tuple[Hashable, Any]]) -> Verdict:
        allowed, flags = self._allowed, self.adapter.flags
        verdict = self.start_check(plain + [x for key, x in keyed if key not in allowed])
        apart = [(x, allowed[key]) for key, x in keyed if key in allowed]
        own = [flags.exceeds(x, most) if flags else most.is_exceeded_by(x) for x, most in apart]
        return any_of([verdict, *own]) if own else verdict

    def _bad_among(self, slots: Sequence[Slot]) -> Named:
        allowed, bad = self._allowed, []
        if self.are_finite([s.tensor for s in slots if s.identity() not in allowed]):
            slots = [slot for slot in slots if slot.identity() in allowed]
        for slot in slots:
            allowance = allowed.get(slot.identity(), Allowance(slot.key, Role.BUFFER))
            if allowance.is_exceeded_by(slot.tensor):
                bad.append(slot)
            elif slot.identity() not in allowed and is_bad(slot.tensor):  # A new mask.
                allowed[slot.identity()] = allowance
        return self._named(bad)

    def _is_statistic(self, slot: Slot) -> bool:
        """BatchNorm's are never NaN or Inf on purpose."""
        names = set(self.adapter.statistics)
        return slot.key in names and dict(self.adapter.buffers(slot.module)).keys() >= names

    def _named(self, slots: Sequence[Slot]) -> Named:
        paths = {id(module): path for path, module in self.modules()} if slots else {}
        return {nest.join(paths.get(id(s.module), ""), s.key): s.tensor for s in slots}


def weights_of(model: Any) -> Named:
    """As far as this rank has them."""
    adapter = adapters.of(model)
    return {
        name: adapter.local(tensor).detach()
        for name, tensor in adapter.named_tensors(model)
        if isinstance(tensor, adapter.parameter) and adapter.has_values(tensor)
    }


def several(value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if adapters.of_class(type(value)) is None and isinstance(value, (list, tuple, Mapping)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {str(key): item for key, item in items}
    return {"": value}


def _adapter_of(value: Any, role: str) -> TrainingAdapter:
    adapter = adapters.of_class(type(value))
    if adapter is None or not isinstance(value, getattr(adapter, role)):
        raise TypeError(
            f"{role} must be a torch, Paddle, Flax NNX or Keras {role}, or several in a list or "
            f"dict, not {type(value).__name__}; for a JAX or NumPy step, leave it out"
        )
    return adapter
