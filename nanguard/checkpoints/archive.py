"""The members of an archive, and those of a zip archive as sources of bytes."""

from __future__ import annotations

import bisect
import functools
import operator
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..base.errors import UnreadableError
from . import zip_directory
from .spool import Spool
from .stream import AsFile, Source, Stream, Window, in_memory, unreadable
from .zip_directory import Listed

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_SIGNATURE = b"PK\x03\x04"
_ENCRYPTED = 1
_OPEN_MEMBERS = 4
_END = "_end_offset"
"""From Python 3.11.8, zipfile refuses a member that runs on into the next, if it knows where."""


class Member(NamedTuple):
    name: str
    """Only a label: no file is ever opened or made under it."""
    content: Source | str
    """Or the reason why it cannot be read. If it is sequential, it lasts until the next member."""
    target: str | None = None
    """If it is a link, the name that it leads to."""


class MemberName(str):
    """``member:tensor``, in an archive of several files. Rules about names go by ``own``."""

    member: str
    own: str

    @classmethod
    def of(cls, member: str, own: str) -> MemberName:
        name = cls(f"{member}:{own}" if own else member)
        name.member, name.own = member, own
        return name


def own_name(name: str) -> str:
    """What a tensor would be called if its file were not in an archive."""
    return own_name(name.own) if isinstance(name, MemberName) else name


class Archive:
    def __init__(self, source: Source, spool: Spool) -> None:
        self.source = source
        listed, directory = zip_directory.read(source)
        offsets = sorted([info.header_offset for info in listed])
        self.members = [info for info in listed if not info.filename.endswith("/")]
        # To go by the directory at the end would be to pass over all but the last archive.
        if offsets[0] if offsets else source.size - 22:
            raise UnreadableError(
                "it is a zip archive that is truncated or corrupt, or several end to end, as a "
                ".distcp file without its .metadata is"
            )
        spool.count(sum([info.file_size for info in self.members]))
        bounds = [*offsets, directory]
        self._open = functools.partial(_open, _Unlisted.zip(source), bounds)
        # An open member remembers how far it has been decompressed.
        self._opened = functools.lru_cache(_OPEN_MEMBERS)(self._open)

    def checked(self, info: Listed) -> Source:
        """Its checksum is tested when it is read to the end."""
        # zipfile puts no bound on the output of one read of any other method.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnreadableError("it is compressed by a method other than deflate")
        if info.flag_bits & _ENCRYPTED:
            raise UnreadableError("it is encrypted")
        return _Member(info, self._opened, self.source)

    def loaded(self, info: Listed) -> Source | None:
        """A copy in memory of one that can be ``checked``, unless it is damaged."""
        try:
            return in_memory(self._open(info).head(info.file_size), self.source.progress)
        except UnreadableError:
            return None

    def direct(self, info: Listed) -> Source:
        """Straight from the file if it is not compressed, which is several times as fast."""
        if info.compress_type != zipfile.ZIP_STORED or info.flag_bits & _ENCRYPTED:
            return self.checked(info)
        header = self.source.read(info.header_offset, _LOCAL_HEADER.size)
        signature, name, extra = _LOCAL_HEADER.unpack(header)
        if signature != _SIGNATURE or info.compress_size != info.file_size:
            raise UnreadableError("its entry in the zip archive is corrupt")
        return Window(self.source, info.header_offset + len(header) + name + extra, info.file_size)

    def starts(self, infos: Sequence[Listed], sizes: Sequence[int]) -> list[int] | None:
        """Where ``direct`` would find each, if all are there, uncompressed and of such sizes."""
        _, _, flags, methods, _, packed, own, offsets = zip(*infos, strict=True)
        is_plain = not any(methods) and not any(each & _ENCRYPTED for each in set(flags))
        if not is_plain or packed != own or any(map(operator.lt, own, sizes)):
            return None
        size = _LOCAL_HEADER.size
        try:
            headers = self.source.read_each(offsets, size)
        except UnreadableError:
            return None
        signatures, names, extras = zip(*_LOCAL_HEADER.iter_unpack(headers), strict=True)
        starts = [at + size + a + b for at, a, b in zip(offsets, names, extras, strict=True)]
        is_within = max(map(operator.add, starts, own)) <= self.source.size
        return starts if is_within and set(signatures) == {_SIGNATURE} else None

    def as_members(self, infos: Iterable[Listed]) -> Iterator[Member]:
        for info in infos:
            try:
                member = Member(info.filename, self.direct(info))
            except UnreadableError as error:
                member = Member(info.filename, error.reason)
            yield member


def _open(archive: zipfile.ZipFile, bounds: list[int], info: Listed) -> Source:
    own = zipfile.ZipInfo(info.orig_filename)
    for field in Listed._fields[2:]:
        setattr(own, field, getattr(info, field))
    if hasattr(own, _END):
        following = bisect.bisect(bounds, info.header_offset, hi=len(bounds) - 1)
        setattr(own, _END, bounds[following])
    try:
        return Stream(archive.open(own), info.file_size, None)
    except UnreadableError:
        raise
    except Exception as error:
        raise unreadable(error) from error


class _Member(Source):
    __slots__ = ("_info", "_opened")

    def __init__(self, info: Listed, opened: Callable[[Listed], Source], whole: Source) -> None:
        super().__init__(info.file_size, whole.progress, False)
        self._info, self._opened = info, opened

    def fill(self, offset: int, memory: memoryview) -> None:
        self._opened(self._info).fill(offset, memory)

    @property
    def is_sequential(self) -> bool:
        return True


class _Unlisted(AsFile):
    """zipfile opens the members. It is shown an empty archive first, so that it lists none."""

    @classmethod
    def zip(cls, source: Source) -> zipfile.ZipFile:
        archive = zipfile.ZipFile(file := cls(in_memory(b"PK\5\6" + bytes(18))))
        file._source = source
        return archive
