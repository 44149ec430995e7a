"""An evaluation loop that finds which data breaks a model."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from typing import Any

from ..base import ranks
from ..base.errors import printable
from ..base.patching import Undo
from ..base.validation import require_count
from ..guard import layers
from ..guard.replay import Call, Outcome
from ..tensors import frameworks, nest
from ..training import adapter as adapters
from ..training import values, variables
from ..training.choice import state_of
from ..training.model_state import ModelState
from ..training.recording import Recording
from ..training.returned_state import ReturnedState
from ..training.state import TrainState
from ..training.values import Named
from ..training.variable_state import VariableState
from . import batches
from .result import Audit, Totals, merged, title

_EVENTS = ("on_run_start", "on_batch_start", "on_batch_end", "on_run_end")
_NO_STEP = ". If the model needs only a part of a batch, pass a function step(model, batch)"


def audit(
    model: Any,
    loaders: Any,
    step: Callable[[Any, Any], Any] | None = None,
    *,
    max_batches: int | None = None,
    callbacks: Any = (),
    verbose: bool = True,
    group: Any = None,
) -> Audit:
    """Run a model over its data in eval mode, and say which batches give NaN or Inf, and why.

    Args:
        model: A model, or any function of a batch.
        loaders: One iterable of batches, a list of those, or a mapping from names to them.
        step: A function ``step(model, batch)`` that returns the loss or a dict of metrics. The
            default calls the model.
        max_batches: The most batches to take from each loader.
        callbacks: Objects with any of the methods ``on_run_start``, ``on_batch_start``,
            ``on_batch_end`` and ``on_run_end``.
        verbose: Print the progress, and then the results.
        group: The torch.distributed process group, by default all ranks. Every rank in it must call
            this, and all get one merged result.
    """
    named = batches.named_loaders(loaders)
    if max_batches is not None:
        require_count("max_batches", max_batches, 1)
    if not callable(model if step is None else step):
        raise TypeError("audit needs a model that can be called, or a function step(model, batch)")
    ranks.validate(group)
    run = _Run(model, step, _listed(callbacks), group)
    with Undo() as undo:
        run.prepare(undo)
        run.tell("on_run_start")
        results = {}
        for name, loader in named.items():
            with _progress(title(name), loader, max_batches, verbose) as advance:
                results[name] = merged(
                    run.over(name, itertools.islice(loader, max_batches), advance)
                )
            if not results[name].batches:
                raise ValueError(f"loader {name!r} yielded no batches. Has it been used already?")
            if results[name].ok and not (run.has_looked or ranks.is_running()):
                raise ValueError(
                    f"nothing was checked: for loader {name!r}, the step returned no tensor or "
                    "number. Return the loss, or the model's output"
                )
    result = Audit(results)
    run.tell("on_run_end", result)
    if verbose:
        result.print()
    return result


class _Run:
    def __init__(self, model: Any, step: Any, callbacks: list[Any], group: Any) -> None:
        is_module = bool(variables.of_model(model) or adapters.of_class(type(model)))
        self._train: TrainState[Any] = (is_module and state_of(model, None)) or ReturnedState()
        self._model, self._callbacks, self._group = model, callbacks, group
        self._ranks = ranks.Ranks(group, near=nest.sampled(model)[1])
        self._has_own_step = step is not None
        step = step or batches.default_step(self._train.model if is_module else model)
        self._step: Callable[[Any], Any] = lambda batch: step(model, batch)
        self._excused: set[Hashable] = set()
        self.has_looked = False
        """At any number, in the present loader."""
        self._seen: list[Any] = []
        """What the model has put out for this batch. An accuracy hides the NaN it was made of."""

    def prepare(self, undo: Undo) -> None:
        if isinstance(train := self._train, ModelState):
            adapter = train.adapter
            undo.enter(adapter.no_grad())
            modes = [(module, module.training) for _, module in adapter.modules(self._model)]
            undo.add(_restore_modes, adapter, modes)
            adapter.set_training(self._model, False)
            if self._has_own_step and not train.is_compiled:
                adapter.on_output(undo, train.model, self._saw)
        else:
            train.before_call(undo)
        if isinstance(train, VariableState):
            train.variables.evaluate(undo, self._model)
        self._outputs = layers.Outputs(undo, train)

    def tell(self, event: str, *args: Any) -> None:
        for callback in self._callbacks:
            if hasattr(callback, event):
                getattr(callback, event)(*args)

    def over(
        self, name: Hashable, loader: Iterable[Any], advance: Callable[[], object]
    ) -> dict[Any, Totals]:
        """Each rank's."""
        totals, has_ranks, self.has_looked = Totals(), ranks.is_running(), False
        to_replay: Call | None = None
        for index, batch in enumerate(loader):
            self.tell("on_batch_start", name, index, batch)
            recording = Recording(self._train.adapter, self._step, (batch,), {})
            call = Call(self._train, index, {}, self._ranks, Undo(), recording=recording)
            if is_first := not totals.bad:
                to_replay = call
            result = self._one(call, batch, totals)
            if is_first and totals.bad and not has_ranks and totals.finding is None:
                totals.finding, totals.note, *_ = self._replay(call)
            self.tell("on_batch_end", name, index, batch, result)
            advance()
        if not has_ranks:
            return {None: totals}
        # A sharded model's forward pass needs all ranks, so the others run their last batch again.
        if self._ranks.any(bool(totals.bad)) and to_replay:
            totals.finding, totals.note, *_ = self._replay(to_replay)
        return dict(self._ranks.gather(totals))

    def _one(self, call: Call, batch: Any, totals: Totals) -> Any:
        index = call.step
        self._seen, self._outputs.largest = [], {}
        totals.batches += 1
        # A replay on one rank alone would leave the others waiting in its collectives.
        has_ranks = ranks.is_running()
        replay = functools.partial(self._replay, call)
        try:
            result = self._step(batch)
        except Exception as error:  # Such as a distribution's, which refuses NaN.
            finding = None if has_ranks else replay().finding
            if finding is None:
                advice = "" if self._has_own_step else _NO_STEP
                error.add_note(f"nanguard.audit was at batch {index}{advice}")
                raise
            totals.finding = totals.finding if totals.bad else finding
            totals.bad[index] = batches.bad_rows(batch, ())
            return None
        bad = self._bad_in(result)
        if bad and not call.is_excused(bad, self._excused, replay):
            totals.bad[index] = batches.bad_rows(batch, bad.values())
        else:
            totals.add_layers(self._outputs.largest)
            for key, value in batches.metrics_in(
                result, only_scalars=not self._has_own_step
            ).items():
                totals.add_mean(key, value)
        return result

    def _saw(self, output: Any) -> None:
        self._seen.append(output)

    def _bad_in(self, result: Any) -> Named:
        outputs, self._seen = self._seen, []
        self.has_looked = self.has_looked or any(
            nest.walk([outputs, result], enter_iterators=False)
        )
        bad = self._train.bad_results(result) if result is not None or not outputs else {}
        for output in outputs:  # -Inf is how a model rules out a class, so only NaN counts here.
            leaves = values.leaves({"the model's output": output}).items()
            bad |= {n: x for n, x in leaves if (tally := values.bad_tally(x)) and tally.nan}
        return bad

    def _replay(self, call: Call) -> Outcome:
        obstacle = call.recording.obstacle() if call.recording else ""
        if self._ranks.any(bool(obstacle)):
            reason = obstacle or "another rank could not replay its own"
            return Outcome(None, f"The batch was not replayed, because {reason}.")
        self._seen, call.snapshot = [], self._train.snapshot(call.recording)
        return call.replay_judging(self._bad_in)


def _restore_modes(adapter: adapters.TrainingAdapter, modes: list[tuple[Any, bool]]) -> None:
    """Through each module's own method, which may do more than set the flag."""
    for module, training in modes:
        if module.training != training:
            adapter.set_training(module, training)
    for module, training in modes:
        module.training = training


def _listed(callbacks: Any) -> list[Any]:
    found = list(callbacks) if isinstance(callbacks, (list, tuple)) else [callbacks]
    for each in found:
        if not any(hasattr(each, event) for event in _EVENTS):
            raise TypeError(f"a callback needs one of the methods {', '.join(_EVENTS)}: {each!r}")
    return found


@contextlib.contextmanager
def _progress(name: str, loader: Any, most: int | None, shown: bool) -> Iterator[Callable[[], Any]]:
    if not (shown and sys.stderr and sys.stderr.isatty()) or frameworks.rank():
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console

    total = most
    with contextlib.suppress(TypeError):  # A loader over a stream has a __len__ that raises.
        total = min(len(loader), most or sys.maxsize) if isinstance(loader, Sized) else most
    label = progress.TextColumn("{task.description}", markup=False)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    options = {"console": Console(stderr=True), "transient": True, "redirect_stdout": False}
    with progress.Progress(label, *columns, **options) as bar:  # type: ignore[arg-type]
        yield functools.partial(bar.advance, bar.add_task(printable(name), total=total))
