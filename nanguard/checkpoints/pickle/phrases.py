"""Follows at one stroke the two dozen instructions that torch.save writes for a tensor.

The records are those that the instructions would give one by one. What is at all unusual is left
to be read that way.
"""

from __future__ import annotations

import re
import struct
from typing import Any

from .records import Global, Phrase, Record

_GET, _PUT, _INT = rb"(?:h.|j....)", rb"r(....)", rb"(?:K.|M..|J....)"
_SIZES = rb"%b\x85|%b%b\x86|%b{3}\x87|\(%b{4,8}t" % ((_INT,) * 5)
# The storage's persistent id, the offset, the shape and the strides unless
# it is a scalar, requires_grad, the hooks, perhaps a dtype, and the call.
_TENSOR = re.compile(
    rb"\(\((%b%b)X(.)\0\0\0([0-9]{1,20})%b" % (_GET, _GET, _PUT)
    # "cpu" comes from the memo, and a name such as "cuda:0" is written anew each time.
    + rb"(?:(?=[hj])|X(.\0\0\0[a-z]{1,20}:[0-9]{1,4})%b(?![hj]))" % _PUT
    + rb"(%b?%b)t%bQ(%b)" % (_GET, _INT, _PUT, _INT)
    + rb"(?:(%b)%b(%b)%b|\)\))" % (_SIZES, _PUT, _SIZES, _PUT)
    + rb"([\x88\x89]%b\))R%b(|%b)t%bR%b" % (_GET, _PUT, _GET, _PUT, _PUT),
    re.DOTALL,
)
_INSTRUCTION = re.compile(rb"%b|%b|." % (_GET, _INT), re.DOTALL)
_PUTS = {4 * count: struct.Struct(f"<{count}I").pack for count in range(5, 9)}
_NAME, _AFTER_NAME = struct.Struct("<BI").unpack_from, struct.Struct("<BIBB").unpack_from
_LONGEST_NAME = 255
_MOST_KNOWN = 4096


UNMADE = object()
"""In the memo, a part of a tensor's arguments. No pickle of torch's asks for one again."""
_UNMADE_5, _UNMADE_3 = (UNMADE,) * 5, (UNMADE,) * 3


class Phrases:
    def __init__(self, stack: list[Any], memo: list[Any]) -> None:
        self._stack, self._memo = stack, memo
        self._known: dict[tuple[Any, ...], Phrase] = {}
        self._settled = 0
        """Nothing in the memo before this is unmade."""

    def follow(self, data: bytes, at: int, end: int) -> tuple[int, int]:
        """From a MARK, as far as it can. Gives the place, and how many instructions it took."""
        stack, memo, known, count = self._stack, self._memo, self._known, 0
        while stack and type(stack[-1]) is Global and (found := _TENSOR.match(data, at, end)):
            kind, size, key, a, on, b, place, c, start, shape, d, step, e, hook, f, dtype, g, h = (
                found.groups(b"")
            )
            n, puts = len(memo), b"".join((a, b, c, d, e, f, g, h))
            if puts != _PUTS[len(puts)](*range(n, n + len(puts) // 4)) or size[0] != len(key):
                break
            parts = stack[-1].name, on, kind, place, start, shape, step, hook, dtype
            if (phrase := known.get(parts) or self._learn(parts)) is None:
                break
            record = stack[-1] = Record(stack[-1], ())
            record.phrase, record.key = phrase, key.decode()
            memo.append(record.key)
            if on:
                memo.append(phrase.after_key[0])
            memo += _UNMADE_5 if shape else _UNMADE_3
            memo.append(record)
            at, count = found.end(), count + phrase.instructions
            # In a state dict, the next name follows, and the function to call for its tensor.
            code, length = _NAME(data, at)
            if code != 0x58 or length > _LONGEST_NAME or (after := at + 5 + length) + 7 > end:
                break
            put, index, get, maker = _AFTER_NAME(data, after)
            if (
                put != 0x72
                or index != len(memo)
                or get != 0x68
                or maker >= index
                or memo[maker] is UNMADE
            ):
                break
            memo.append(data[at + 5 : after].decode("utf-8", "surrogatepass"))
            stack += memo[index], memo[maker]
            at, count = after + 7, count + 3
        return at, count

    def settle(self) -> None:
        """Makes all that is unmade. It forgets its phrases, as the memo may be about to change."""
        memo, at = self._memo, self._settled
        while at < len(memo):
            if memo[at] is UNMADE:
                end = at + (5 if memo[at + 3] is UNMADE else 3)
                args = memo[end].args
                memo[at:end] = args[0].id, *(args[2:4] if args[2] else ()), args[5], args
            at += 1
        self._settled = at
        self._known.clear()

    def _learn(self, parts: tuple[Any, ...]) -> Phrase | None:
        codes = [_INSTRUCTION.findall(part) for part in parts[2:]]
        try:
            kind, place, (offset,), shape, steps, (tracked, hooks), dtype = map(self._values, codes)
        except IndexError:
            return None
        if any(value is UNMADE for value in (*kind, *place, hooks, *dtype)):
            return None
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        # The others are the key, BINPERSID, two each of MARK, TUPLE and REDUCE, five that store
        # in the memo, and two more of those or two of EMPTY_TUPLE.
        count = sum(map(len, codes)) + 15
        if device := parts[1]:
            if device[0] != len(device) - 4:
                return None
            place, count = (device[4:].decode(), *place), count + 2
        phrase = Phrase(kind, place, offset, shape, steps, tracked, hooks, dtype, count)
        self._known[parts] = phrase
        return phrase

    def _values(self, codes: list[bytes]) -> tuple[Any, ...]:
        values = []
        for code in codes:
            if len(code) > 1:
                values.append(self._memo[_number(code)] if code[0] in b"hj" else _number(code))
            elif code in b"\x88\x89":
                values.append(code == b"\x88")
        return tuple(values)


def _number(code: bytes) -> int:
    return int.from_bytes(code[1:], "little", signed=code.startswith(b"J"))
