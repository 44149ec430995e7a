"""Tells the user's own code from libraries', and finds where in it an operation was called."""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib.util
import linecache
import os
import sys
import sysconfig
import tokenize
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

_FRAMEWORKS = ("nanguard", "numpy", "torch", "jax", "paddle")
_SUBMODULES = ("named_modules", "named_sublayers")  # In torch, and in Paddle.
_DEMO = os.path.join(os.path.dirname(os.path.dirname(__file__)), "cli", "demo.py")
_LAUNCHERS = os.path.join(sysconfig.get_path("scripts"), "")
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")


class Owner(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    FRAMEWORK = enum.auto()


class Line(NamedTuple):
    file: str
    number: int

    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def code(self) -> str:
        """The text without its comment, and without any string that is more than one word."""
        return _without_prose(self, linecache.getline(*self))


class Site(NamedTuple):
    """Where an operation was called. It holds no strong reference to a module."""

    op: str
    line: Line | None = None
    inside: Line | None = None
    """A line of a library, or of a hand-written backward, further in than ``line``."""
    module: Callable[[], Any] | None = None
    root: Callable[[], Any] | None = None
    """The outermost module that was running."""


@functools.lru_cache(maxsize=1024)
def _without_prose(line: Line, text: str) -> str:
    """From the top of the file, since the line may begin inside a string."""
    kept, source = list(text), iter(linecache.getlines(line.file))
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for kind, word, start, end, _ in tokenize.generate_tokens(lambda: next(source, "")):
            if start[0] > line.number:
                break
            if end[0] >= line.number and (kind == tokenize.COMMENT or len(word.split()) > 1):
                first = start[1] if start[0] == line.number else 0
                last = end[1] if end[0] == line.number else len(kept)
                kept[first:last] = " " * (last - first)
    return "".join(kept).strip()


@functools.cache
def _framework_folders() -> tuple[str, ...]:
    specs = [importlib.util.find_spec(n) for n in _FRAMEWORKS if sys.modules.get(n, True)]
    folders = [path for spec in specs if spec for path in spec.submodule_search_locations or ()]
    return tuple(os.path.join(folder, "") for folder in folders)


@functools.lru_cache(maxsize=8192)
def owner_of(file: str) -> Owner:
    if file == _DEMO:
        return Owner.USER
    if file.startswith(
        (*_framework_folders(), _LAUNCHERS, "<frozen", "<eval_with_key", "<@beartype")
    ):
        return Owner.FRAMEWORK
    if f"site-packages{os.sep}" in file or f"dist-packages{os.sep}" in file:
        return Owner.LIBRARY
    return Owner.FRAMEWORK if file.startswith(_STANDARD_LIBRARY) else Owner.USER


def pick(lines: Iterable[Line]) -> tuple[Line | None, Line | None]:
    """From a stack, innermost first: the user's line, and a library's further in."""
    inside = None
    for line in lines:
        owner = owner_of(line.file)
        if owner is Owner.USER:
            return line, inside
        if owner is Owner.LIBRARY and inside is None:
            inside = line
    return None, inside


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Innermost first."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def here(
    op: str, module_call: CodeType | None = None, frame: FrameType | None = None, model: Any = None
) -> Site:
    """The site on the running stack. ``module_call`` is the code through which modules are run.

    This is on the path of every op that autograd records, so it is one tight loop. With a
    ``model`` to take names from, it does not go on to find the outermost module.
    """
    line = inside = innermost = outermost = None
    frame, user, framework = frame or sys._getframe(1), Owner.USER, Owner.FRAMEWORK
    while frame is not None:
        code = frame.f_code
        if code is module_call:
            innermost, outermost = innermost or frame, frame
        elif line is None and (owner := owner_of(code.co_filename)) is not framework:
            if owner is user:
                line = Line(code.co_filename, frame.f_lineno)
            elif inside is None:
                inside = Line(code.co_filename, frame.f_lineno)
        if model is not None and line is not None and innermost is not None:
            break
        frame = frame.f_back
    if innermost is None or outermost is None:
        return Site(op, line, inside)
    module, root = innermost.f_locals["self"], outermost.f_locals["self"]
    return Site(op, line, inside, weakref.ref(module), weakref.ref(root))


def run_closure(closure: Callable[[], Any]) -> Any:
    """Marks the stack: a closure or a replay runs the forward pass inside an optimizer's step."""
    return closure()


def module_paths(site: Site, model: Any) -> Iterator[tuple[Any, str]]:
    """The modules around the site's, with dotted paths from the model or the outermost module."""
    module = site.module and site.module()
    best: list[tuple[Any, str]] = []
    for root in roots(site, model) if module is not model else ():
        named = [(each, str(name)) for name, each in _members(root, *_SUBMODULES)]
        path = next((name for each, name in named if each is module), "")
        if path and (root is model or len(named) > len(best)):
            best = named
            if root is model:
                break
    return ((each, name.replace("_orig_mod.", "")) for each, name in best if name)


def tensor_path(is_it: Callable[[Any], bool], site: Site, model: Any) -> str | None:
    """The name of a parameter or a buffer."""
    for root in roots(site, model):
        named = [*_members(root, "named_parameters"), *_members(root, "named_buffers")]
        for name, tensor in named:
            if is_it(tensor):
                return str(name)
    return None


def roots(site: Site, model: Any) -> Iterator[Any]:
    """The modules that may hold what is to be named, most likely first."""
    if model is not None:
        yield model
    found = []
    for frame in frames():  # A method such as training_step, which is not called as a module.
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and owner_of(code.co_filename) is not Owner.FRAMEWORK:
            found.append(frame.f_locals.get("self"))
    found.insert(-1, site.root() if site.root else None)
    yield from (each for each in reversed(found) if hasattr(type(each), "named_parameters"))


def _members(root: Any, *methods: str) -> Iterable[tuple[str, Any]]:
    method = next((getattr(root, name) for name in methods if hasattr(root, name)), None)
    return method() if method else ()
