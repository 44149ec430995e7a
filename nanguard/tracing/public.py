"""``trace``, ``explain``, and what the first returns."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ..base import listeners, stack
from ..base.errors import warn
from ..base.patching import Undo
from ..report import Level, NonFiniteError
from ..report.finding import Event, Finding

if TYPE_CHECKING:
    from .options import Command
    from .session import Session

Names = str | Iterable[str] | None

_warn_again = functools.partial(warn, again=True)


class Trace:
    """The context manager that ``trace`` returns. Read its results after the block."""

    def __init__(
        self, model: Any, options: dict[str, Any], tell: Callable[[str], None] = _warn_again
    ) -> None:
        """``tell`` is given the message that the trace was incomplete."""
        from .names import may_give_names
        from .options import Options

        if model is not None and not may_give_names(model):
            raise TypeError(
                "model must be a torch, Paddle, Flax NNX, Keras or TensorFlow model, not "
                f"{type(model).__name__}; to trace a function, use nanguard.explain(fn, *args)"
            )
        self._model, self._options = model, Options.parse(**options)
        self._tell = tell
        self._session: Session | None = None
        self._context: contextlib.AbstractContextManager[None] | None = None
        self._is_explaining = False
        """Then the program goes on with the result, which may be a warning."""

    @property
    def finding(self) -> Finding | None:
        """The first finding in the block, or ``None``."""
        return harm.finding if (harm := self._session and self._session.harms.first) else None

    @property
    def first_origin(self) -> Finding | None:
        """Where the first NaN or Inf arose, even if it did no damage. Masks are left out."""
        return self._session.recorder.first_origin if self._session else None

    @property
    def untraced(self) -> tuple[Event, ...]:
        """The operations that could not be traced. If there are any, a fault may be missed."""
        return tuple(self._session.context.gaps.events.values()) if self._session else ()

    @property
    def _level(self) -> Level:
        return self._options.level

    def _serve(self, command: Command) -> None:
        """Before it starts, makes it the trace of a whole process."""
        self._options = dataclasses.replace(self._options, command=command)

    def _judge_ending(self, error: BaseException | None) -> None:
        if self._session is not None:
            self._session.judge_ending(error)

    def _left_behind(self, variables: dict[str, Any]) -> None:
        """Where steps were seen they have been judged, and a last bad loss was a skipped one."""
        if self._session is not None and not self._session.context.step:
            self._session.judge_results(variables, "was in {} when the script ended".format)

    def __enter__(self) -> Trace:
        if self._context is not None:
            raise RuntimeError("this trace is running already")
        # A guard's replay must see the block's ops itself, and say nothing a second time.
        is_replayed = not self._is_explaining and listeners.is_replaying()
        context = contextlib.nullcontext() if is_replayed else self._running()
        context.__enter__()
        self._context = context
        return self

    def __exit__(self, *exception: Any) -> bool | None:
        context, self._context = self._context, None
        try:
            return context.__exit__(*exception) if context else None
        finally:
            if context and self._session and (summary := self._session.context.gaps.summary()):
                self._tell_of_gaps(summary, sys.exception())

    def _tell_of_gaps(self, summary: str, leaving: BaseException | None) -> None:
        try:
            self._tell(summary)
        except Warning as warning:  # Made an error, it must not take the place of another.
            if leaving is None:
                raise
            leaving.add_note(str(warning))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        from .crashes import is_wrapped
        from .harm import Harm
        from .session import Session

        raises = self._options.level is Level.RAISE
        prints = not (raises and self._is_explaining)
        session = self._session = Session(self._model, self._options, prints_warnings=prints)
        with Undo() as undo:
            session.start(undo)
            try:
                yield
            except SystemExit as leaving:
                if not leaving.code:
                    session.finish()
                raise
            except Exception as error:
                if isinstance(error, NonFiniteError) and not is_wrapped(error):
                    if error.finding is not None and error.report is not None:  # As from a check.
                        session.harms.note(Harm(error.finding, error.report))
                    raise
                with session.context.containing("the program's exception"):
                    if (harm := session.crashes.harm_behind(error)) is not None:
                        harm = session.harms.note(harm)
                        if raises:
                            raise harm.error() from error
                raise
            session.finish()


def trace(
    model: Any = None,
    *,
    level: str | int | None = None,
    stop_at_first: bool | None = None,
    only_ops: Names = None,
    skip_ops: Names = None,
    skip_phases: Names = None,
    skip_tensors: Names = None,
    steps: int | str | Iterable[int] | None = None,
    log: str | os.PathLike[str] | None = None,
) -> Trace:
    """Check every operation in a ``with`` block, and name the one behind a NaN or an Inf.

    It raises ``NonFiniteError``, with a ``finding``, when a bad value does damage, as by reaching
    the loss, a gradient or a weight. An option left as ``None`` is taken from its environment
    variable, such as ``NANGUARD_SKIP_OPS``.

    Args:
        model: The model, so that findings can name its layers and parameters.
        level: ``"raise"``, the default, stops at a finding. ``"warn"`` prints it and goes on.
            ``"overflow"`` also lists results too large for float16, and ``"all"`` every operation.
        stop_at_first: Stop at the first NaN or Inf, even if it would do no damage.
        only_ops: Blame only these operations, such as ``["log", "div"]``.
        skip_ops: Never blame these operations.
        skip_phases: Never blame these: ``"input"``, ``"forward"``, ``"backward"``, ``"optimizer"``,
            ``"loss"`` or ``"communication"``.
        skip_tensors: Entries like ``"op:name"``. That operation, or any for ``*``, is never blamed
            for a tensor whose name contains ``name``.
        steps: Trace only these steps: a number, a list, a range, or text such as ``"10-20"``.
        log: A file to which every operation's figures are appended, for ``nanguard diff``.
    """
    options = dict(locals())
    return Trace(options.pop("model"), options)


def explain(
    fn: Callable[..., Any], *args: Any, trials: bool = False, **options: Any
) -> Finding | None:
    """Run ``fn(*args)`` under the tracer, and return the ``Finding`` for its NaN, or ``None``.

    It reports what ``trace`` does, and also a NaN or Inf in what ``fn`` returns. A training loop
    that blows up has a finding even if every value stays finite. An unrelated exception passes
    through.

    Args:
        fn: The function or model to run.
        *args: Its arguments.
        trials: Run ``fn`` again with one change at a time, such as float32, to show what cures it.
        **options: Any of the arguments of ``trace``.
    """
    from .names import is_model
    from .trials import explaining, verdicts

    if not callable(fn):
        raise TypeError(f"explain takes a function to run, not {type(fn).__name__}")
    if not isinstance(trials, bool):
        raise TypeError(f"trials must be True or False, not {trials!r}")
    owners = (options.pop("model", None), fn, getattr(fn, "__self__", None), *args)
    model = owners[0] if owners[0] is not None else next(filter(is_model, owners), None)
    running = Trace(model, options)
    running._is_explaining = True
    if not trials:
        found = _run(running, fn, args)
        return found and verdicts.with_advice(found)
    trier = explaining.Trials(fn, args, model)
    with Undo() as undo:
        trier.watch_first_run(undo)
        found = _run(running, fn, args)
    return trier.of_clean_run() if found is None else trier.run(found, running._options)


def _run(running: Trace, fn: Callable[..., Any], args: tuple[Any, ...]) -> Finding | None:
    try:
        with running:
            if running._session is not None:
                running._session.calling(fn, args)
            result = stack.run_closure(functools.partial(fn, *args))
            if running._session is not None:
                running._session.judge_results(result, _returned)
    except Exception as error:
        session = running._session
        if session is None or not session.crashes.accounts_for(error):
            raise
    return running.finding or (running._session.histories.warning if running._session else None)


def _returned(name: str) -> str:
    return f"was returned in result.{name}" if name else "was returned"
