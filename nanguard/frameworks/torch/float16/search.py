"""Finds the modules that must stay in float32, here called wide."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ....base.errors import warn
from . import casts, outputs, ranges
from .outputs import SMALL_ERROR
from .plan import Float16Plan, layout_of, require_intact
from .runs import Runner
from .watching import NarrowSites, Profile

_MOST_BISECTIONS = 64
_POINTLESS_SHARE = 0.9


def plan_float16(model: Any, run: Callable[[Any], Any]) -> Float16Plan:
    """Find the modules that must stay in float32 for the rest of a model to run in float16.

    Args:
        model: A torch model. It is left as it was; the plan's ``apply`` converts it.
        run: A function that takes the model and returns its output for typical inputs. It is called
            several times.
    """
    modules = casts.modules_of(model)
    if not callable(run):
        raise TypeError(f"run must be a function of the model, not a {type(run).__name__}")
    if not any(map(casts.has_parameters, modules.values())):
        raise ValueError("the model has no float32, float16 or bfloat16 parameters to convert")
    require_intact(modules)
    search = _Search(modules, Runner(model, modules, run))
    wide = search.out_of_range()
    error = first_error = search.error(wide)
    if error > SMALL_ERROR:
        wide, error = search.bisect(wide)
    if (share := search.share(wide)) > _POINTLESS_SHARE:
        reason = "their values do not fit float16"
        if first_error > SMALL_ERROR:
            reason = f"with float32 only where values are too large, the error is {first_error:.2g}"
        warn(
            f"found no float16 plan with an error below {SMALL_ERROR}, short of keeping "
            f"{share:.0%} of the parameters in float32, as this one does: {reason}"
        )
    return search.plan(wide, error)


class _Search:
    def __init__(self, modules: Mapping[str, Any], runner: Runner) -> None:
        self._modules, self._runner = modules, runner
        self._owners = {name for name, module in modules.items() if casts.has_parameters(module)}
        # `run` may give float16 inputs, as for a model that is in float16 already.
        float32 = dict.fromkeys({"", *self._owners}, torch.float32)
        self._profile = profile = Profile(modules)
        runner(modules, float32, {}, profile)
        self._reference = runner(modules, float32, {})
        outputs.require_sound(self._reference)
        if not any(profile.users.values()):
            raise ValueError("run did not use the weights of the model that it was given")
        self._called = profile.outermost | set(profile.callers)
        self._weighted, self._ties = self._sharing()

    def _sharing(self) -> tuple[set[str], dict[str, frozenset[str]]]:
        """The modules that hold or use parameters, and for each module those of the same dtype."""
        held = {id(each) for name in self._owners for each in casts.weights_of(self._modules[name])}
        sharers = {key: set(self._profile.users[key]) for key in held}
        for name, module in self._modules.items():
            for key in held.intersection(map(id, casts.weights_of(module))):
                sharers[key].add(name)
        ties = {name: frozenset([name]) for name in self._modules}
        for names in sharers.values():
            group = frozenset().union(*(ties[name] for name in names))
            ties.update(dict.fromkeys(group, group))
        return set().union(*sharers.values()), ties

    def _tied(self, names: Iterable[str]) -> set[str]:
        return set().union(*(self._ties[name] for name in names))

    def _casts(self, wide: set[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The dtypes of modules' inputs, and of their outputs.

        The code of a module that is wide or has weights sees one dtype, in its arguments and from
        the modules that it calls. Others take what comes, so a float32 residual stream passes
        through them. The outermost cast too, so that no plan depends on the caller's dtype.
        """
        own = dict.fromkeys(self._weighted, torch.float16) | dict.fromkeys(wide, torch.float32)
        inputs = dict.fromkeys({"", *self._profile.outermost}, torch.float16) | own
        results = {}
        for name, callers in self._profile.callers.items():
            if callers & wide:
                results[name] = torch.float32
            elif callers <= self._weighted:
                results[name] = torch.float16
        return inputs, results

    def out_of_range(self) -> set[str]:
        """Those that would hold a large value in float16, or that raise in it."""
        profile = self._profile
        wide = self._tied(
            (profile.meeting_large & self._weighted)
            | (profile.given_large & profile.outermost)
            | {
                name
                for name, tensor, dtype in casts.targets(self._modules, ())
                if dtype == torch.float16 and ranges.exceeds(tensor, ranges.LARGEST)
            }
        )
        # Only a mixed run shows which large values are in float32 anyway, as a norm's squares are.
        while True:
            narrow = NarrowSites()
            with _may_fail():
                self._runner(wide, *self._casts(wide), narrow)
                narrow.raised_in = None  # The model has caught it.
            more = {name for name, _ in narrow.sites & profile.large_sites}
            if narrow.raised_in is not None:
                more.add(narrow.raised_in)
            if more <= wide:
                return wide
            wide |= self._tied(more)

    def error(self, wide: set[str]) -> float:
        with _may_fail():
            return outputs.error(self._runner(wide, *self._casts(wide)), self._reference)
        return math.inf

    def bisect(self, needed: set[str]) -> tuple[set[str], float]:
        """From all in float32, gives float16 to each group that bears it, and splits the others."""
        wide = self._tied({"", *needed, *self._called, *self._used()})
        error = outputs.error(self._runner(wide, *self._casts(wide)), self._reference)
        if error > SMALL_ERROR:
            raise ValueError(
                f"run does not repeat: two float32 runs differ, with an error of {error:.2g}, so "
                "no plan can be verified. Give it the same inputs at each call, and seed any "
                "generator of its own inside it"
            )
        queue: list[tuple[float, int, list[frozenset[str]]]] = []
        numbers = itertools.count()

        def split(units: list[frozenset[str]]) -> None:
            middle = len(units) // 2
            for half in (units[:middle], units[middle:]) if middle else ():
                heapq.heappush(queue, (-self.share(set().union(*half)), next(numbers), half))

        # A wide parent would cure its child as well, and hide which of them needs it.
        parents = set().union(*self._profile.callers.values()) - self._weighted - needed
        if parents and (with_fewer := self.error(wide - parents)) <= SMALL_ERROR:
            wide, error = wide - parents, with_fewer
        spare = wide - needed
        split(list(dict.fromkeys(self._ties[name] for name in self._modules if name in spare)))
        for _ in range(_MOST_BISECTIONS):
            if not queue:
                break
            *_, units = heapq.heappop(queue)
            fewer = wide.difference(*units)
            if (with_fewer := self.error(fewer)) <= SMALL_ERROR:
                wide, error = fewer, with_fewer
            else:
                split(units)
        return wide, error

    def _used(self) -> set[str]:
        return {
            name
            for name in self._owners
            if any(
                self._profile.users.get(id(each)) for each in casts.weights_of(self._modules[name])
            )
        }

    def share(self, names: Iterable[str]) -> float:
        """Of the model's parameters."""
        own = {each for name in names for each in self._modules[name].parameters(recurse=False)}
        total = sum(each.numel() for each in self._modules[""].parameters())
        return float(sum(each.numel() for each in own) / max(total, 1))

    def plan(self, wide: set[str], error: float) -> Float16Plan:
        inputs, results = (
            {
                name: str(table[name]).removeprefix("torch.")
                for name in self._modules
                if name in table
            }
            for table in self._casts(wide)
        )
        unused = self._owners - self._used() - wide
        return Float16Plan(
            tuple(name for name in self._modules if name in wide),
            error,
            self.share(wide),
            tuple(name for name in self._modules if name in unused),
            inputs,
            results,
            layout_of(self._modules),
        )


@contextlib.contextmanager
def _may_fail() -> Iterator[None]:
    """What ran in float32 may raise in mixed dtypes, which counts against that mix."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception:
        pass
