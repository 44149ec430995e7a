"""The event log that traces and guards write: one JSON object on each line."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..base.errors import warn
from . import storage

VERSION = 1

_LONGEST_LINE = 64 << 20


class LogFile:
    """Each line is one write, so a killed process leaves whole lines."""

    def __init__(self, path: Path, rank: int | None) -> None:
        name = path.name if rank is None else f"{path.stem}.rank{rank}{path.suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = open(path.with_name(name), "ab+", buffering=0)  # noqa: SIM115
        if self._file.seekable() and self._file.seek(0, os.SEEK_END):
            self._file.seek(-1, os.SEEK_END)
            if self._file.read(1) != b"\n":  # A full disk can still cut a line short.
                self._file.write(b"\n")

    def write(self, line: str) -> None:
        self._file.write(f"{line}\n".encode(errors="backslashreplace"))

    def record(self, kind: str, **fields: Any) -> None:
        self.write(json.dumps({"version": VERSION, "type": kind, **fields}, allow_nan=False))

    def close(self) -> None:
        self._file.close()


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
    """Each with its offset. A run's last line may have been cut short, and is then left out."""
    broken: str | None = None
    any_read = ended = False
    while (place := file.tell(), line := file.readline(_LONGEST_LINE))[1]:
        if not line.removeprefix(b"\xef\xbb\xbf").strip():
            continue
        try:
            record = storage.parse(line, "log", VERSION)
            storage.field(record, "type", str)
        except ValueError as error:
            if broken or not any_read or _is_json(line):
                raise ValueError(broken or f"{os.fspath(path)}: {error}") from None
            broken = f"{os.fspath(path)} is damaged at byte {place:,}: {error}"
            ended = line.endswith(b"\n")
            continue
        if broken and record["type"] != "start":
            raise ValueError(broken)
        broken, any_read = None, True
        yield place, record
    if broken and ended:
        raise ValueError(broken)
    if not any_read:
        raise ValueError(f"{os.fspath(path)} is empty")


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
