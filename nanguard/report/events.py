"""The event log that traces and guards write: one JSON object on each line."""

from __future__ import annotations

import contextlib
import errno
import io
import json
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..base.errors import warn, warn_safely
from . import storage

VERSION = 1

_LONGEST_LINE = 64 << 20
_TAIL = 1 << 20
_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_OPENING = b'{"version": 1, "type": "'
_ONE_LOST = {"version": VERSION, "type": "lost", "count": 1}

# One for all logs, since a guard and a trace may share a file.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class LogFile:
    """It keeps whole lines through a kill or a full disk, and says how many it has lost."""

    def __init__(self, path: Path, rank: int | None, *, is_json: bool = True) -> None:
        name = path.name if rank is None else f"{path.stem}.rank{rank}{path.suffix}"
        self._path, self._is_json = path.with_name(name), is_json
        self._file: io.FileIO | None = None
        self._start = _encoded(_json("start", rank=rank)) if is_json else b""
        """Until it has been written."""
        self._lost = 0
        """Since the last record that said so."""
        self._last_op = b""
        self._failure = ""
        self._shows_loss = self._has_warned = False

    def open(self) -> None:
        """Raises for a bad path, which nothing else here does."""
        with self._locked():
            try:
                self._opened()
            except OSError as error:
                if error.errno not in _FULL:
                    raise
            self._append(b"")

    def write(self, line: str) -> None:
        self._write(_encoded(line), is_op=False)

    def record(self, kind: str, **fields: Any) -> None:
        self._write(_encoded(_json(kind, **fields)), is_op=kind == "op")

    def close(self) -> None:
        """The next record opens it again."""
        with self._locked():
            if self._lost:
                self._append(b"")
            self._release()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with _lock:
            yield
            is_news = bool(self._failure) and not self._has_warned
            self._has_warned |= is_news
        if is_news:  # Outside the lock, since a warning's handler may wait for one of its own.
            warn_safely(
                f"the log could not be written: {self._failure}. The run goes on, and "
                f"{self._path} will lack its records until that is mended"
            )

    def _write(self, line: bytes, *, is_op: bool) -> None:
        with self._locked():
            if self._append(line):
                self._last_op = line if is_op else self._last_op
                return
            self._lost += 1
            # There may never be room again, and the log would pass for that of a shorter run.
            if not (self._shows_loss or self._append(b"")):
                self._mark_loss_over_last_op()

    def _append(self, line: bytes) -> bool:
        loss = self._loss(self._lost) if self._lost else b""
        try:
            _append_whole(self._opened(), self._start + loss + line)
        except OSError as error:
            self._release()
            self._failure = str(error)
            return False
        self._start, self._lost = b"", 0
        self._shows_loss |= bool(loss)
        return True

    def _mark_loss_over_last_op(self) -> None:
        """This needs no more room than the log has."""
        op, self._last_op = self._last_op, b""
        mark = self._loss(self._lost + 1)[:-1].ljust(len(op) - 1) + b"\n"
        if len(mark) != len(op):
            return
        with contextlib.suppress(OSError), io.FileIO(self._path, "r+") as file:
            start = file.seek(max(file.seek(0, os.SEEK_END) - _TAIL, 0))
            if (found := file.read(_TAIL).rfind(op)) < 0:
                return
            for line in op, mark:  # The op first, which tests the write and cannot spoil it.
                file.seek(start + found)
                if file.write(line) != len(line):
                    return
            self._lost, self._shows_loss = 0, True

    def _loss(self, count: int) -> bytes:
        text = f"nanguard: lines lost here, since they could not be written: {count}"
        return _encoded(_json("lost", count=count) if self._is_json else text)

    def _opened(self) -> io.FileIO:
        if self._file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            file = self._file = io.FileIO(self._path, "a+")
            if file.seekable() and file.seek(0, os.SEEK_END):
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # A crash of the machine can still cut a line short.
                    try:
                        _append_whole(file, b"\n")
                    except OSError:
                        self._release()
                        raise
        return self._file

    def _release(self) -> None:
        file, self._file = self._file, None
        try:
            if file is not None:
                file.close()
        except OSError as error:  # NFS tells of a full disk only now.
            self._lost += 1
            self._failure = str(error)


def _json(kind: str, **fields: Any) -> str:
    return json.dumps({"version": VERSION, "type": kind, **fields}, allow_nan=False)


def _encoded(line: str) -> bytes:
    return f"{line}\n".encode(errors="backslashreplace")


def _append_whole(file: io.FileIO, data: bytes) -> None:
    """In one write if there is room, so that a kill cannot come in the middle."""
    written = 0
    try:
        while written < len(data):
            written += file.write(data[written:])
    except OSError:
        with contextlib.suppress(OSError):
            # Unless another process has appended since.
            if written and (end := file.tell()) == os.fstat(file.fileno()).st_size:
                file.truncate(end - written)
        raise


def lost_in(record: Mapping[str, Any]) -> int:
    """How many records are missing where this one stands."""
    return max(int(storage.field(record, "count", int)), 1) if record["type"] == "lost" else 0


def describe_loss(count: int) -> str:
    """A log that ends with a loss cannot say how much more followed."""
    records = "1 record was" if count == 1 else f"{count:,} records were"
    return f"at least {records} lost while it was written, as on a full disk"


def last_run(path: str | os.PathLike[str]) -> Iterator[Mapping[str, Any]]:
    """The records since the last ``start``. A log is appended to, so it may hold several runs."""
    with open(path, "rb") as file:
        starts = [place for place, record in _records(file, path) if record["type"] == "start"]
        if len(starts) > 1:
            warn(f"{os.fspath(path)} holds {len(starts)} runs, and only the last is read")
        file.seek(starts[-1] if starts else 0)
        yield from (record for _, record in _records(file, path))


def records(path: str | os.PathLike[str]) -> Iterator[Mapping[str, Any]]:
    with open(path, "rb") as file:
        yield from (record for _, record in _records(file, path))


def _records(file: Any, path: str | os.PathLike[str]) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """Each with its offset. A line that was cut short comes as a ``lost`` record."""
    broken: str | None = None
    """Why the last line is damage, unless it turns out to be the last of its run."""
    nothing_read: str | None = f"{os.fspath(path)} is empty"
    ended = False
    while (place := file.tell(), line := file.readline(_LONGEST_LINE))[1]:
        if not line.removeprefix(b"\xef\xbb\xbf").strip():
            continue
        try:
            record = storage.parse(line, "log", VERSION)
            storage.field(record, "type", str)
        except ValueError as error:
            problem, is_cut = f"{os.fspath(path)}: {error}", _is_cut(line)
            if broken or _is_json(line) or (nothing_read and not is_cut):
                raise ValueError(broken or problem) from None
            nothing_read = nothing_read and problem
            if not is_cut:
                broken = f"{os.fspath(path)} is damaged at byte {place:,}: {error}"
                ended = line.endswith(b"\n")
            yield place, _ONE_LOST
            continue
        if broken and record["type"] != "start":
            raise ValueError(broken)
        broken = nothing_read = None
        yield place, record
    if broken and ended:
        raise ValueError(broken)
    if nothing_read:
        raise ValueError(nothing_read)


def _is_cut(line: bytes) -> bool:
    """The start of a record, after which the first release wrote a line's end or the next one."""
    start = line[:1] + line[1:].rstrip(b"\n").partition(b"{")[0]
    return _OPENING.startswith(start[: len(_OPENING)])


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
