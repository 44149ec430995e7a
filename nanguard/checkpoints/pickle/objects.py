"""Walks the records of a pickle, and names the tensors among them."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...base.errors import UnreadableError
from ...devices.formats import FORMATS
from ...tensors.nest import join
from .. import limits
from ..bundles import Bundle, Found
from ..stored import Entry, Stored
from ..stream import Source, Window
from . import columns, numpy, tensordict
from .numpy import Array, Children, Row
from .records import Global, Record, Reference
from .state_dicts import Bundler
from .torch import DENSE, Storage, Tensors
from .unpickling import Text, as_bytes, fields, malformed

Embedded = Callable[[Source], Iterator[Entry] | None]
"""Reads bytes that turn out to be a file of a known format."""

FROM_BYTES = "torch.storage._load_from_bytes"

_ATOMS = frozenset([type(None), bool, int, float, str, Text, Global])
# A state dict's names leave these attributes out.
_UNNAMED = frozenset(["_modules", "_parameters", "_buffers", "_local_tensor"])
_SPECIAL_KEYS = _UNNAMED | {"", "_flat_weights"}
_MAPPINGS = ("builtins.dict", "collections.OrderedDict", "collections.defaultdict")
_HOLDERS = (
    *(f"builtins.{name}" for name in ("list", "tuple", "set", "frozenset")),
    "collections.deque",
    "torch.jit._pickle.restore_type_tag",
    "torch.jit._pickle.build_tensorlist",
    "torch._utils._rebuild_device_tensor_from_numpy",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch._utils._rebuild_xla_tensor",
)
# Their bytes are known not to be numbers.
_HARMLESS: tuple[str, ...] = ("datetime.", "zoneinfo.", "uuid.", "re.", "numpy.dtype")
_HARMLESS += ("dill.", "cloudpickle.", "sentencepiece.")
_LONGEST_DIGEST = 64
_LONGEST_NAME = 2000
_MOST_VISITS = 16
"""A shared container goes by this many of its names. All of them could be exponentially many."""


class _Owner(NamedTuple):
    """The unknown object that some raw bytes would belong to, and how many of them are suspect."""

    name: str
    least: int


class _Level(NamedTuple):
    container: int
    children: Iterator[tuple[Any, ...]]
    name: str
    owner: _Owner | None


class Walk:
    def __init__(
        self,
        find: Callable[[Any], Storage],
        bundler: Bundler,
        embedded: Embedded,
        *,
        paddle: bool,
        plain: bool,
    ) -> None:
        self._bundler = bundler
        self._is_plain_pickle = plain
        self._tensors, self._embedded, self._paddle = Tensors(find), embedded, paddle
        self._found = self._floats = 0
        self._plain: dict[Record, Stored] = {}
        """An array that has several names is listed under all, and measured once."""

    def entries(self, root: Any) -> Iterator[Found]:
        marks = numpy.PADDLE_NAMES, numpy.PADDLE_SLICES
        if type(root) is Record:
            self._paddle |= any(mark in (root.flat_pairs or ())[::2] for mark in marks)
        levels = [_Level(0, iter([("", root)]), "", None)]
        depths: dict[int, int] = {}
        visits: dict[int, int] = {}
        kept = []  # So that no other object takes the id of one that was visited.
        while levels:
            level = levels[-1]
            name = level.name
            try:
                for child in level.children:
                    if type(value := child[1]) not in _ATOMS:
                        break
                else:
                    depths.pop(levels.pop().container, None)
                    continue
                if type(value) is Bundle:
                    yield self._beneath(name, value)
                    continue
                name = join(name, _key(child[0]))[:_LONGEST_NAME]
                if type(value) is Record and value.maker in DENSE:  # Most are, and hold no others.
                    yield name, self._counted(self._tensors.dense(value))
                    continue
                owner = child[2] if len(child) > 2 else level.owner
                container = id(value.items if type(value) is Row else value)
                if container in depths:  # What is on a cycle is not entered again.
                    visits.update(
                        (on.container, _MOST_VISITS) for on in levels[depths[container] :]
                    )
                if visits.get(container, 0) >= _MOST_VISITS:
                    continue
                opened = self._open(value, owner)
            except UnreadableError as error:
                opened = error
            if isinstance(opened, (Stored, UnreadableError)):
                yield name, self._counted(opened if isinstance(opened, Stored) else opened.reason)
            elif len(levels) > limits.DEEPEST_NEST:
                raise UnreadableError(f"it is nested beyond the limit of {limits.DEEPEST_NEST:,}")
            else:
                visits[container], depths[container] = visits.get(container, 0) + 1, len(levels)
                kept.append(value)
                levels.append(_Level(container, iter(opened), name, owner))

    def _counted(self, content: Stored | str) -> Stored | str:
        self._found += 1
        self._floats += isinstance(content, str) or _is_inexact(content.dtype)
        return content

    def _beneath(self, name: str, bundle: Bundle) -> Bundle:
        self._found += len(bundle.names)
        self._floats += any(_is_inexact(each.format.name) for each in set(bundle.layouts))
        names = [f"{name}.{key}"[:_LONGEST_NAME] for key in bundle.names] if name else bundle.names
        return bundle._replace(names=names)

    def _open(self, value: Any, owner: _Owner | None) -> Stored | UnreadableError | Children:
        if isinstance(value, (Stored, UnreadableError)):
            return value
        if isinstance(value, Array):
            return numpy.children(value, paddle=self._paddle)
        # In a framework's file, such a list is a history of metrics, where NaN is usual.
        if type(value) is list and self._is_plain_pickle and _is_floats_with_nan(value):
            raise UnreadableError("it is a list of Python floats, not an array, and has NaN in it")
        if type(value) in (list, tuple):
            return enumerate(value)
        if type(value) is Row:
            return value.children()
        if type(value) is Reference:
            match value.id:
                case ("module", *_):  # The legacy format saves a class with its source.
                    return ()
            return self._tensors.whole(value)
        if type(value) is Record and (tensor := self._tensors.rebuild(value)):
            return tensor
        if type(value) in (bytes, Window, Record) and (source := as_bytes(value)):
            return self._bytes(source, owner)
        return self._record(value)

    def _record(self, record: Record) -> Stored | Children:
        maker = record.maker
        if record in self._plain:
            return self._plain[record]
        from_paddle = numpy.paddle_tensor(record)
        if array := from_paddle or numpy.parse(record):
            found = numpy.children(array, paddle=self._paddle or from_paddle is not None)
            match found:
                case [("", Stored() as only)]:
                    return self._plain.setdefault(record, only)
            return found
        if maker == tensordict.CONSOLIDATED:
            match record.args:
                case (metadata, Record() as storage):
                    return tensordict.children(metadata, self._tensors.rebuild(storage))
            raise malformed()
        if (column := columns.children(record)) is not None:
            return column
        if maker == FROM_BYTES:
            return self._tensors.whole(record)
        if maker.startswith("torch._utils._rebuild_parameter") and record.args:
            data = record.args[0]
            if type(data) is Record and (tensor := self._tensors.rebuild(data)):
                data = copy.copy(tensor)
                data.is_parameter = True
                if len(record.args) <= 3:
                    return self._plain.setdefault(record, data)
            return [("", data), *(("", state) for state in _parts_of(record.args[3:4]))]
        if maker.startswith("torch._tensor._rebuild_from_type"):
            return self._subclass(record)
        if maker in _MAPPINGS:
            return self._mapping(record)
        if maker in _HOLDERS:
            return [*(("", arg) for arg in record.args[:1]), *enumerate(record.items or ())]
        return _unknown(record)

    def _mapping(self, record: Record) -> Iterator[Any]:
        named = fields(record)
        pairs = self._bundler.pairs(record, _SPECIAL_KEYS)
        if numpy.PADDLE_SLICES in named:
            pairs = enumerate(numpy.paddle_state(record))
        described = (_Owner("a dict with a dtype", 1),) if "dtype" in named else ()
        is_module = "_parameters" in named
        del named
        for number, (key, value) in pairs:
            if type(key) is str and key == "_flat_weights" and is_module:
                continue  # A recurrent layer lists its parameters a second time.
            # An optimizer's state is keyed by the parameters themselves.
            yield number if type(key) is Record else key, value, *described
            if type(key) not in _ATOMS:
                yield f"{number}.key", key
        for arg in record.args:  # Python 2 passes an OrderedDict its items.
            is_pairs = type(arg) is list and all(type(p) is list and len(p) == 2 for p in arg)
            yield from arg if is_pairs else [("", arg)]
        yield "", record.state

    def _subclass(self, record: Record) -> Iterator[Any]:
        match record.args:
            case (Global() as maker, kind, tuple(args), state):
                pass
            case _:
                raise malformed()
        is_wrapper = maker.name.endswith("_rebuild_wrapper_subclass")
        if not is_wrapper:
            yield "", Record(maker, args)
        before, floats = self._found, self._floats
        name = kind.name if type(kind) is Global else "a tensor subclass"
        for part in _parts_of([state]):
            if name.endswith(".DTensor") and "_local_tensor" in fields(part):
                part = fields(part)["_local_tensor"]  # The rest describes the devices.
            yield "", part, _Owner(name, 1)
        if is_wrapper and self._found == before:
            raise UnreadableError(f"it is a {name}, which holds no tensor that nanguard knows")
        match args if is_wrapper and self._floats == floats else None:
            case (_, Global(name=dtype), *_) if _is_inexact(dtype.removeprefix("torch.")):
                raise UnreadableError(
                    f"it is a {name}, which keeps its scales in a packed layout of its own"
                )

    def _bytes(self, source: Source, owner: _Owner | None) -> Children:
        if (entries := self._embedded(source)) is not None:
            return ((n, UnreadableError(e) if isinstance(e, str) else e) for n, e in entries)
        if owner is not None and source.size >= owner.least and not _is_text(source.head(512)):
            raise UnreadableError(
                f"it is {source.size:,} raw bytes in {owner.name}, and they may be a tensor"
            )
        return ()


def _unknown(record: Record) -> Iterator[Any]:
    """Bytes that make an object are suspect. Short ones among its attributes are digests."""
    name = record.maker or "an unknown object"
    if name.startswith(_HARMLESS):
        made_of = attribute = None
    else:
        made_of = _Owner(name, 2)
        attribute = made_of if "shape" in fields(record) else _Owner(name, _LONGEST_DIGEST + 1)
    for number, arg in enumerate(record.args):
        yield number if len(record.args) > 1 else "", arg, made_of
    for number, item in enumerate(record.items or ()):
        yield number, item, attribute
    for key, value in record.pairs():
        yield key, value, attribute
        yield "key", key, None
    for part in _parts_of([record.state]):
        yield "", part, attribute if type(part) is Record and part.maker in _MAPPINGS else made_of


def _is_inexact(dtype: str) -> bool:
    return dtype not in FORMATS or FORMATS[dtype].kind != "integer"


def _is_floats_with_nan(items: list[Any]) -> bool:
    return len(items) > 1 and all(type(x) is float for x in items) and any(map(math.isnan, items))


def _parts_of(states: Any) -> Iterator[Any]:
    """The state of an object with slots is a pair of dicts."""
    for state in states:
        match state:
            case tuple((None | Record(maker="builtins.dict"), Record(maker="builtins.dict"))):
                yield from state
            case _:
                yield state


def _key(key: Any) -> str:
    if type(key) is str:
        return "" if key in _UNNAMED else key
    if type(key) is tuple:  # As in a flattened Flax tree.
        return ".".join(_key(part) if type(part) is not tuple else "?" for part in key[:32])
    if type(key) is bytes:
        return key.decode(errors="backslashreplace")
    if type(key) in (bool, float, type(None)) or (type(key) is int and abs(key) < 2**64):
        return str(key)
    return "?"


def _is_text(head: bytes) -> bool:
    """Such as a configuration in JSON. The last character may be cut short."""
    text = "".join(head.decode(errors="replace")[:-1].split())
    return len(text) > 3 and text.isprintable() and "\N{REPLACEMENT CHARACTER}" not in text
