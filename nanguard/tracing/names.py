"""Finds the dotted names of modules and tensors, from the model or from the running stack."""

from __future__ import annotations

import functools
import inspect
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from ..base import stack
from ..base.errors import UnreadableError, quoted
from ..base.stack import Site
from ..checks import all_finite, scan
from ..devices.protocol import Stats
from ..tensors import frameworks, nest
from ..tensors.adapter import Kind
from ..training import adapter as adapters
from ..training import variables
from .operands import Kinds, Operand


class Names:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.roots: weakref.WeakSet[Any] = weakref.WeakSet()
        """The outermost modules that have been called."""
        self.arguments: Mapping[str, Stats] = {}
        """The figures of the traced function's bad arguments, where those are known."""
        self.function: Any = None
        """The traced function, where there is one."""
        self._paths: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._misses: weakref.WeakKeyDictionary[Any, set[Hashable]] = weakref.WeakKeyDictionary()
        """For a module with no path, each set of roots that was searched for it."""

    def search_again(self) -> None:
        """A model can gain modules."""
        self._misses.clear()

    def of_module(self, site: Site) -> str | None:
        if site.path is not None:
            return site.path
        module = site.module() if site.module else None
        if isinstance(module, str):  # The tracer knows the path by itself.
            return module
        if not isinstance(module, Hashable) or module is None or module is self.model:
            return None
        if module not in self._paths:
            roots = list(self._roots_at(site))
            if (searched := tuple(map(id, roots))) not in self._misses.get(module, ()):
                self._paths.update(paths_around(module, roots, self.model))
                if module not in self._paths:
                    self._misses.setdefault(module, set()).add(searched)
        return self._paths.get(module)

    def of_tensor(self, is_it: Callable[[Any], bool], site: Site) -> str | None:
        """Of a parameter or a buffer of the modules that are running."""
        if self.model is not None and (name := _tensor_name(is_it, iter([self.model]))):
            return name
        names = (_tensor_name(is_it, iter([root])) for root in self._roots_at(site))
        return max(filter(None, names), key=len, default=None)  # From the outermost.

    def of_parameter(self, parameter: Any) -> str | None:
        """In any module that has run."""
        roots = [*self._roots_at(Site("")), *self.roots]
        return _tensor_name(lambda each: each is parameter, iter(roots))

    def of_layers(self, parameters: Sequence[Any]) -> list[str]:
        """For each parameter, the module that holds it."""
        names: dict[int, str] = {}
        unnamed = set(map(id, parameters))
        for root in {id(each): each for each in (*self._roots_at(Site("")), *self.roots)}.values():
            for name, tensor in _named_tensors(root) if unnamed else ():
                if id(tensor) in unnamed:
                    names[id(tensor)] = name.rpartition(".")[0] or name
                    unnamed.remove(id(tensor))
                    if not unnamed:
                        break
        return [names.get(id(each), f"parameter {n}") for n, each in enumerate(parameters)]

    def of_argument(self, stats: Stats) -> str | None:
        names = [name for name, each in self.arguments.items() if each == stats]
        return names[0] if len(names) == 1 else None

    def arguments_with(self, kinds: Kinds) -> dict[str, Stats]:
        """Those that could account for such values. An Inf may have become NaN."""
        return {n: each for n, each in self.arguments.items() if each.num_inf or kinds & Kinds.NAN}

    def calling(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        """Before the call, which may write to its arguments."""
        called = getattr(function, "forward", function) if is_model(function) else function
        try:
            given = dict(inspect.signature(called).bind(*args).arguments)
        except (TypeError, ValueError):
            given = {"args": tuple(args)}
        self.function = function
        self.arguments = {
            name: stats for name, leaf in nest.plain_leaves(given) if (stats := _if_bad(leaf))
        }

    def _roots_at(self, site: Site) -> Iterator[Any]:
        """The modules that may hold what is to be named, most likely first."""
        if self.model is not None:
            yield self.model
        found = []
        for frame in stack.frames():  # A method such as training_step is not called as a module.
            is_frameworks = stack.owner_of(frame.f_code.co_filename) is stack.Owner.FRAMEWORK
            if frame.f_code.co_varnames[:1] == ("self",) and not is_frameworks:
                found.append(frame.f_locals.get("self"))
        found.insert(-1, site.root() if site.root else None)
        yield from filter(is_model, reversed(found))


class Update:
    """Names what an optimizer brings to its step, should that be bad."""

    def __init__(self, optimizer: Any, names: Names) -> None:
        self._optimizer, self._names = weakref.ref(optimizer), names

    @functools.cached_property
    def bad_rate(self) -> tuple[str, float] | None:
        """The first parameter whose learning rate is not finite, and that rate."""
        if (optimizer := self._optimizer()) is not None:
            adapter = adapters.of(optimizer)
            for number, parameter in enumerate(adapter.parameters(optimizer)):
                if not math.isfinite(rate := adapter.settings(optimizer, parameter).rate):
                    return self._name(number, parameter), rate
        return None

    def claims(self, operand: Operand, tensor: Any) -> bool:
        """If the tensor is of the optimizer's state, its operand is named as that."""
        if (optimizer := self._optimizer()) is not None:
            for key, parameter, state in adapters.of(optimizer).updated(optimizer):
                for slot in (slot for slot, each in state.items() if each is tensor):
                    operand.name = f"{slot} for {self._name(key, parameter)}"
                    operand.is_optimizer_state = True
        return operand.is_optimizer_state

    def _name(self, key: object, parameter: Any) -> str:
        name = self._names.of_parameter(parameter)
        return quoted(name) if name else f"parameter {key}"


def _if_bad(value: Any) -> Stats | None:
    """To look at a lazy array would compute it."""
    is_lazy = hasattr(type(value), "__dask_graph__")
    if (
        is_lazy
        or is_model(value)
        or not (type(value) is float or frameworks.adapter_for(type(value)))
    ):
        return None
    try:
        return None if all_finite(value) else next(iter(scan([value]).bad.values()), None)
    except UnreadableError:
        return None


def is_model(value: Any) -> bool:
    """A wrapper that is no module may still name its parameters."""
    is_known = adapters.of_model(value) or variables.of_model(value)
    return is_known is not None or hasattr(type(value), "named_parameters")


def may_give_names(value: Any) -> bool:
    """A model of a framework that has no training adapter is known only to its tracer."""
    adapter = frameworks.adapter_for(type(value))
    is_known = adapter is not None and adapter.kind(type(value)) is Kind.MODEL
    return is_known or is_model(value) or hasattr(value, "named_parameters")


def paths_around(module: Any, roots: list[Any], model: Any) -> list[tuple[Any, str]]:
    """The modules of the model if that holds this one, or else of the largest root that does."""
    best: list[tuple[Any, str]] = []
    for root in roots:
        adapter = variables.of_model(root) or adapters.of_model(root)
        modules = adapter.modules(root) if adapter else getattr(root, "named_modules", _none)()
        named = [(each, str(path)) for path, each in modules if path]
        if any(each is module for each, _ in named) and (root is model or len(named) > len(best)):
            best = named
            if root is model:
                break
    return [pair for pair in best if isinstance(pair[0], Hashable)]


def _none() -> Iterator[tuple[str, Any]]:
    return iter(())


def _named_tensors(root: Any) -> Iterator[tuple[str, Any]]:
    if (own := variables.of_model(root)) is not None:
        return iter(variables.named_tensors(own, root))
    adapter = adapters.of_model(root)
    return (
        adapter.named_tensors(root) if adapter else iter(getattr(root, "named_parameters", _none)())
    )


def _tensor_name(is_it: Callable[[Any], bool], roots: Iterator[Any]) -> str | None:
    for root in roots:
        if name := next((name for name, tensor in _named_tensors(root) if is_it(tensor)), None):
            return str(name)
    return None
