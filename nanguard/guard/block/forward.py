"""One recorded call of a module. A step may make several, so each must cost very little."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...base import stack
from ...base.failures import pass_on_signals
from ...base.stack import Line
from ...training import randomness
from ...training.adapter import TrainingAdapter
from ...training.recording import LARGEST_COPIED, MOST_WATCHED, Recording
from ...training.values import Named

_DEEPEST = 3


class ModuleCall:
    """Calls a module as if from the program's line, which is no longer on the stack."""

    def __init__(self, module: Any) -> None:
        self.module, self._lines = module, stack.caller()

    @property
    def __wrapped__(self) -> Any:
        """For the names of the arguments."""
        return self.module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.from_its_line(functools.partial(self.module, *args, **kwargs))

    def from_its_line(self, function: Callable[[], Any]) -> Any:
        for line in filter(None, reversed(self._lines)):
            function = functools.partial(_frame_at(line), function)
        return stack.run_closure(function)


def _frame_at(line: Line) -> Callable[[Callable[[], Any]], Any]:
    run = lambda function: function()  # noqa: E731 - A def would put the call on a later line.
    run.__code__ = run.__code__.replace(co_filename=line.file, co_firstlineno=line.number)
    return run


class Forward(Recording):
    """It holds no graph, which would keep the activations alive."""

    function: ModuleCall
    _adapter: TrainingAdapter
    _attributes = ()  # type: ignore[assignment]
    _copy_all = _takes_iterator = is_computed = False
    """The last says whether an argument came out of earlier ops of the step."""
    nbytes = 0
    _copied: list[tuple[Any, int]]

    def __init__(
        self,
        adapter: TrainingAdapter,
        module: Any,
        arguments: tuple[tuple[Any, ...], Mapping[str, Any]],
        earlier: Forward | None,
        *,
        copies: bool,
    ) -> None:
        """Unless it ``copies`` the small tensors, it only notes their versions."""
        self.function, self._adapter, self._copies = ModuleCall(module), adapter, copies
        self._uncopied, self._copied, self.floats = [], [], []
        self.args = tuple(map(self._held, arguments[0]))
        self.kwargs = {key: self._held(value) for key, value in arguments[1].items()}
        self.given, self.is_training = (self.args, self.kwargs), module.training
        if earlier is None:
            self.random = randomness.capture(adapter)
        else:  # Few modules draw from Python's or NumPy's generator, whose states are slow to get.
            self.random = {**earlier.random, adapter.name: adapter.random_state()}
        self._enter_modes = adapter.modes(())
        self.numbers = range(start := adapter.next_node(), start)
        """Of the nodes that it has added to autograd's graph."""
        self.outputs: list[int | None] = []
        """The node of each tensor that it returned."""
        self.result: Any = None
        """The first of those, if it is small."""

    def returned(self, output: Any) -> None:
        adapter = self._adapter
        self.numbers = range(self.numbers.start, adapter.next_node())
        try:
            tensors = [output] if type(output) is adapter.tensor else outputs_in(adapter, output)
            self.outputs = list(map(adapter.node_of, tensors))
            if tensors and adapter.nbytes(tensors[0]) <= LARGEST_COPIED:
                self.result = adapter.detached(tensors[0])
        except RuntimeError as error:  # As inside a torch.func transform.
            pass_on_signals(error)

    def wrote_an_argument(self) -> bool:
        version = self._adapter.version
        return self.lost_an_argument() or any(version(x) != old for x, old in self._copied)

    def _kept_tensor(self, adapter: TrainingAdapter, value: Any, /) -> Any:
        is_plain = type(value) is adapter.tensor
        if adapter is not self._adapter or (not is_plain and isinstance(value, adapter.parameter)):
            return super()._kept_tensor(adapter, value)
        self.nbytes += (size := adapter.nbytes(value))
        if adapter.needs_gradient(value):
            self.is_computed, value = True, adapter.detached(value)
        elif len(self.floats) < MOST_WATCHED and adapter.is_float(value):
            self.floats.append(value)
        if self._copies and size <= LARGEST_COPIED:
            self._copied.append((value, adapter.version(value)))
            return adapter.copy(value)
        self._uncopied.append((adapter, value, adapter.version(value)))
        return value

    def names_of_floats(self) -> list[str]:
        named: Named = self.tensors()
        adapter = self._adapter
        own = (name for name, x in named.items() if isinstance(x, adapter.tensor))
        floats = [
            n for n in own if adapter.is_float(named[n]) and not adapter.needs_gradient(named[n])
        ]
        return [*floats, *[""] * len(self.floats)][: len(self.floats)]


def outputs_in(adapter: TrainingAdapter, output: Any) -> list[Any]:
    """A result may also be an object that holds them, as a distribution is."""
    if not isinstance(output, (adapter.tensor, adapter.model, dict, list, tuple)):
        output = getattr(output, "__dict__", ())
    return list(_tensors_in(adapter.tensor, output, 0))


def _tensors_in(tensor: type, value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, tensor):
        yield value
    elif depth < _DEEPEST and isinstance(value, (dict, list, tuple)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(tensor, each, depth + 1)
