"""Reads a pickle into inert records. Nothing that it names is imported or called.

Python's own unpickler cannot be made safe by ``find_class`` alone: it allocates whatever a length
or a memo index claims, hashes keys of any depth, and loads every array's bytes. Here nothing from
the file is hashed, and long strings and bytes stay in the file.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from ...base.errors import UnreadableError
from .. import limits
from ..stream import Source, Window, in_memory, latin1
from .phrases import UNMADE, Phrases
from .records import Global, Record, Reference

_LONGEST_IN_MEMORY = 1024
_LEAST_WINDOW, _WINDOW = 1 << 12, 1 << 16
_MARGIN = 2 * _LONGEST_IN_MEMORY + 16
"""The most bytes that one instruction takes from the window."""
_PADDING = 16
_HIGHEST_STACK = 2_000_000


class Text(Window):
    """A long string, as UTF-8."""

    __slots__ = ()


class Pickle(NamedTuple):
    value: Any
    end: int
    references: list[Reference]


Inline = Callable[[Record, Source, int], tuple[Any, int]]
"""Reads the raw bytes that follow one of joblib's records, and tells where they end."""

DICT = Global("builtins", "dict")
_CONSTANTS = {ord("N"): None, ord(")"): (), 0x88: True, 0x89: False}
_UINT32 = struct.Struct("<I").unpack_from
_NUMBERS = {
    ord("J"): struct.Struct("<i"),
    ord("M"): struct.Struct("<H"),
    ord("G"): struct.Struct(">d"),
}
# What a counted run of bytes is, and the width of its count.
_RUNS = {
    0x8C: ("text", 1),
    ord("X"): ("text", 4),
    0x8D: ("text", 8),
    ord("C"): ("bytes", 1),
    ord("B"): ("bytes", 4),
    0x8E: ("bytes", 8),
    0x96: ("bytes", 8),
    ord("U"): ("python2", 1),
    ord("T"): ("python2", 4),
    0x8A: ("integer", 1),
    0x8B: ("integer", 4),
}
_IGNORED = {0x80: 1, 0x95: 8, 0x98: 0}  # PROTO, FRAME and READONLY_BUFFER, with their lengths.


def matches(head: bytes) -> bool:
    return head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5")


def load(source: Source, start: int = 0, inline: Inline | None = None) -> Pickle:
    """The pickle, of protocol 2 to 5, that begins at ``start``."""
    return _run(_Machine(source, start, inline), by_phrases=False)


def load_saved(source: Source) -> Any:
    """The value of a pickle in one of torch's zip archives, which it must fill."""
    value, end, _ = _run(_Machine(source, 0, None), by_phrases=True)
    if end < source.size:
        raise UnreadableError("its pickle is corrupt")
    return value


def _run(machine: _Machine, *, by_phrases: bool) -> Pickle:
    try:
        return machine.run(by_phrases)
    except UnreadableError:
        raise
    except (IndexError, ValueError, TypeError, AttributeError, struct.error):
        raise UnreadableError("its pickle is corrupt") from None


class _Machine:
    def __init__(self, source: Source, start: int, inline: Inline | None) -> None:
        self._source, self._start, self._inline = source, start, inline
        self._base = start
        """The offset of the window."""
        self._skipped, self._ahead = 0, _LEAST_WINDOW // 2
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._references: list[Reference] = []

    def run(self, by_phrases: bool) -> Pickle:
        """The references in phrases are not listed."""
        stack, marks, push = self._stack, self._marks, self._stack.append
        memo: list[Any] = []
        phrases, left = Phrases(stack, memo), limits.MOST_INSTRUCTIONS
        data, at, refill_at = b"", 0, 0
        # The common instructions are written out here: a file of many tensors has millions.
        while left > 0:
            left -= 1
            if at >= refill_at:
                data, refill_at = self._refill(data, at)
                at = 0
            code = data[at]
            at += 1
            if code in (0x72, 0x71):  # LONG_BINPUT, BINPUT
                index = _UINT32(data, at)[0] if code == 0x72 else data[at]
                at += 4 if code == 0x72 else 1
                if index == len(memo):
                    memo.append(stack[-1])
                elif index <= self._consumed(at):
                    phrases.settle()
                    memo += [None] * (index + 1 - len(memo))
                    memo[index] = stack[-1]
                else:
                    raise IndexError
            elif code in (0x68, 0x6A):  # BINGET, LONG_BINGET
                index = data[at] if code == 0x68 else _UINT32(data, at)[0]
                at += 1 if code == 0x68 else 4
                if memo[index] is UNMADE:
                    phrases.settle()
                push(memo[index])
            elif code == 0x4B:  # BININT1
                push(data[at])
                at += 1
            elif code == 0x94:  # MEMOIZE
                memo.append(stack[-1])
            elif code == 0x28:  # MARK
                count = 0
                if by_phrases and data[at] == 0x28:
                    end, count = phrases.follow(data, at - 1, len(data) - _PADDING)
                if count:
                    at, left = end, left + 1 - count
                else:
                    marks.append(len(stack))
            elif code == 0x74:  # TUPLE
                mark = marks.pop()
                stack[mark:] = [tuple(stack[mark:])]
            elif 0x85 <= code <= 0x87:  # TUPLE1 to TUPLE3
                stack[0x84 - code :] = [tuple(stack[0x84 - code :])]
            elif code in _CONSTANTS:
                push(_CONSTANTS[code])
            elif code in _RUNS:
                at = self._run_of_bytes(data, at, *_RUNS[code])
            elif code in _NUMBERS:
                push(_NUMBERS[code].unpack_from(data, at)[0])
                at += _NUMBERS[code].size
            elif code in b"cIL":  # GLOBAL, and Python 2's large integers
                at = self._lines(data, at, code)
            elif code in _IGNORED:
                at += _IGNORED[code]
            elif code == 0x2E:  # STOP
                (value,) = stack
                return Pickle(value, self._base + at, self._references)
            else:
                self._combine(chr(code))
                if code == 0x62 and stack[-1].maker.endswith(".NumpyArrayWrapper"):  # BUILD
                    at = self._inline_array(at)
        raise UnreadableError(
            f"its pickle is longer than the limit of {limits.MOST_INSTRUCTIONS:,} instructions"
        )

    def _consumed(self, at: int) -> int:
        return self._base + at - self._start - self._skipped

    def _refill(self, data: bytes, at: int) -> tuple[bytes, int]:
        """The window from ``at`` on, and where in it to refill again. It never reads backwards."""
        if self._consumed(at) > limits.LARGEST_HEADER:
            raise UnreadableError(
                f"its pickle, without its arrays, is over the limit of "
                f"{limits.LARGEST_HEADER:,} bytes"
            )
        if max(len(self._stack), len(self._marks)) > _HIGHEST_STACK:
            raise UnreadableError(f"its pickle stacks more than the limit of {_HIGHEST_STACK:,}")
        # What is read ahead may be an array's values, so it begins small, and again after each.
        self._ahead = _LEAST_WINDOW if at > len(data) else min(2 * self._ahead, _WINDOW)
        if self._source.is_sequential:  # A bad checksum is the better reason, if it is in reach.
            self._ahead = _WINDOW
        self._base += at
        self._source.require(self._base + 1)
        end = self._base + len(data := data[at:])
        data += self._source.read(end, min(self._ahead, self._source.size - end))
        if self._base + len(data) < self._source.size:
            return data, len(data) - _MARGIN
        # The padding lets an instruction that is cut short end, and be called truncated.
        return data + b"\n" * _PADDING, len(data)

    def _run_of_bytes(self, data: bytes, at: int, kind: str, width: int) -> int:
        count = int.from_bytes(data[at : at + width], "little")
        at += width
        self._source.require(self._base + at + count)
        value: Any
        if count > _LONGEST_IN_MEMORY:
            self._skipped += count
            window = (Text if kind == "text" else Window)(self._source, self._base + at, count)
            value = None if kind == "integer" else window
        elif kind == "text":
            value = data[at : at + count].decode(errors="surrogatepass")
        elif kind == "integer":
            value = int.from_bytes(data[at : at + count], "little", signed=True)
        else:
            value = data[at : at + count]
            if kind == "python2" and value.isascii():
                value = value.decode()
        self._stack.append(value)
        return at + count

    def _inline_array(self, at: int) -> int:
        if self._inline is None:
            raise ValueError
        self._stack[-1], end = self._inline(self._stack[-1], self._source, self._base + at)
        self._skipped += end - self._base - at
        return end - self._base

    def _lines(self, data: bytes, at: int, code: int) -> int:
        lines = []
        for _ in range(2 if code == ord("c") else 1):
            end = data.index(b"\n", at, at + _LONGEST_IN_MEMORY)
            self._source.require(self._base + end + 1)
            lines.append(data[at:end].decode())
            at = end + 1
        self._stack.append(Global(*lines) if len(lines) == 2 else int(lines[0].rstrip("L")))
        return at

    def _combine(self, code: str) -> None:
        stack = self._stack
        match code:
            case "R" | "\x81":  # REDUCE, NEWOBJ
                args = stack.pop()
                stack[-1] = Record(stack[-1], _exactly(tuple, args))
            case "Q":  # BINPERSID
                stack[-1] = Reference(stack[-1])
                self._references.append(stack[-1])
            case "}":
                stack.append(Record(DICT, ()))
            case "]" | "\x8f":  # EMPTY_LIST, EMPTY_SET
                stack.append([])
            case "\x91" | "l":  # FROZENSET, LIST
                stack.append(self._since_mark())
            case "a" | "e" | "\x90":  # APPEND, APPENDS, ADDITEMS
                items = [stack.pop()] if code == "a" else self._since_mark()
                if type(target := stack[-1]) is Record:
                    target.items = target.items or []
                    target = target.items
                target.extend(items)
            case "s" | "u":  # SETITEM, SETITEMS
                flat = [stack.pop(-2), stack.pop()] if code == "s" else self._since_mark()
                if len(flat) % 2:
                    raise ValueError
                target = _exactly(Record, stack[-1])
                target.flat_pairs = target.flat_pairs or []
                target.flat_pairs += flat
            case "b":  # BUILD
                state, target = stack.pop(), _exactly(Record, stack[-1])
                target.state = state if target.state is None else [target.state, state]
            case "\x93":  # STACK_GLOBAL
                name = _exactly(str, stack.pop())
                stack[-1] = Global(_exactly(str, stack[-1]), name)
            case "\x92":  # NEWOBJ_EX
                keywords, args = stack.pop(), _exactly(tuple, stack.pop())
                stack[-1] = Record(stack[-1], (keywords, args))
            case "o":  # OBJ
                maker, *rest = self._since_mark()
                stack.append(Record(maker, tuple(rest)))
            case "0":  # POP
                stack.pop()
            case "1":  # POP_MARK
                self._since_mark()
            case "2":  # DUP
                stack.append(stack[-1])
            case "\x97":
                raise UnreadableError("its pickle's buffers were kept out of band")
            case _:
                raise ValueError

    def _since_mark(self) -> list[Any]:
        mark = self._marks.pop()
        items = self._stack[mark:]
        del self._stack[mark:]
        return items


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise ValueError
    return value


def as_bytes(value: Any) -> Source | None:
    """The bytes that a value stands for, in any protocol."""
    match value:
        case Record(maker="builtins.bytearray", args=(inner,)):
            value = inner
    match value:
        case bytes():
            return in_memory(value)
        case Record(maker="builtins.bytes" | "builtins.bytearray", args=()):
            return in_memory(b"")
        case Record(maker="_codecs.encode" | "builtins.bytearray", args=(str(text), str())):
            return in_memory(text.encode("latin-1", "replace"))
        case Record(maker="_codecs.encode" | "builtins.bytearray", args=(Text() as long, str())):
            return latin1(long)
    return value if type(value) is Window else None


def fields(value: Any) -> dict[str, Any]:
    """The entries of a dict, or the attributes of an object, that go by a string."""
    if type(value) is Record and value.flat_pairs is None and type(value.state) is Record:
        value = value.state
    pairs = value.pairs() if type(value) is Record else ()
    return {key: item for key, item in pairs if type(key) is str}


def sizes(value: Any) -> tuple[int, ...]:
    """A shape, an index or strides."""
    if type(value) is Record and value.maker == "torch.Size" and value.args:
        value = value.args[0]
    if type(value) not in (tuple, list) or len(value) > limits.MOST_AXES:
        raise malformed()
    for number in value:
        if type(number) is not int or not 0 <= number < 2**63:
            raise malformed()
    return tuple(value)


def malformed() -> UnreadableError:
    return UnreadableError("its record in the pickle is corrupt, or of an unknown form")
