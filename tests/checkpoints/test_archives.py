"""Weights in zip, tar, gzip, bzip2 and xz files."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import tarfile
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import nanguard as ng
from nanguard import checkpoints
from nanguard.checkpoints import limits
from nanguard.compare import Tolerance, compare
from nanguard.report.builder import ReportBuilder
from support import INF, NAN, assert_stats, values
from support.writers import tarred, torch_bytes, zipped

BAD = values((30, 20), ((9, 2), NAN), ((3, 17), INF))
TORCH = torch_bytes({"w": torch.from_numpy(BAD)})
CLEAN = torch_bytes({"w": torch.ones(3)})
LOG = b"step 1, loss 0.3\n" * 9000
PADDLE_HEADER = bytes(16) + b"\x08\0\0\0" + b"\x08\x05\x10\x80\x80\x80\x80\x08"  # 2**31 floats.
PACKERS = {"gz": lambda data: gzip.compress(data, 1), "bz2": bz2.compress, "xz": lzma.compress}
ARCHIVES = {
    "zip": zipped,
    "stored.zip": lambda members: zipped(members, zipfile.ZIP_STORED),
    "tar": tarred,
    **{f"tar.{end}": lambda m, pack=pack: pack(tarred(m)) for end, pack in PACKERS.items()},
}
EACH_ARCHIVE = pytest.mark.parametrize("kind", ARCHIVES)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")


def scan(name, data, **options):
    """By its folder, so that it must be found too."""
    Path(name).write_bytes(data)
    return ng.scan(".", **options)


def npy(array):
    np.save(data := io.BytesIO(), array)
    return data.getvalue()


@EACH_ARCHIVE
def test_one_file_among_harmless_ones_keeps_its_tensors_names(kind):
    harmless = {
        "log": LOG,
        "old.log.gz": gzip.compress(LOG),
        "._policy": BAD.tobytes(),
        "DONE": b"",
    }
    harmless |= {".git/index": BAD.tobytes(), "code.zip": zipped({"train.py": b"import torch\n"})}
    report = scan(f"epoch.{kind}", ARCHIVES[kind](harmless | {"a/policy": TORCH, "b.txt": LOG}))
    assert (list(report), dict(report.unread)) == (["w"], {})
    assert_stats(report["w"], BAD)


@EACH_ARCHIVE
def test_several_files_go_by_their_members_names(kind):
    members = {
        "last.ckpt": torch_bytes({"callbacks": {"best": {"kth_value": torch.tensor(INF)}}}),
        "data.pkl": pickle.dumps({"w": BAD}),
        "inner/model.safetensors": safetensors.numpy.save({"w": BAD}),
        "mean.npy": npy(BAD),
        "old.tar.gz": tarred({"model.pt": TORCH}, "w:gz"),
    }
    report = scan(f"epoch.{kind}", ARCHIVES[kind](members))
    names = ["data.pkl:w", "inner/model.safetensors:w", "mean.npy", "old.tar.gz:w"]
    assert (list(report.bad), dict(report.unread)) == (names, {})
    assert list(report.notes) == ["last.ckpt:callbacks.best.kth_value"]
    assert ng.Report.from_json(report.to_json()) == report
    assert list(ng.scan(".", skip="w").bad) == ["mean.npy"]
    assert list(ng.scan(".", skip="inner").bad) == [n for n in names if "inner" not in n]


@EACH_ARCHIVE
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("raw.dat", BAD.tobytes(), "unknown kind"),
        ("notes.txt", LOG[:5000] + BAD.tobytes() * 9, "unknown kind"),
        ("raw.gz", gzip.compress(BAD.tobytes()), "not in a format"),
        ("empty.pt", b"", "empty"),
        ("page.pt.gz", gzip.compress(b"<html>Not found</html>"), "HTML"),
        ("cut.pt", TORCH[:-9], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_member_that_cannot_be_read_is_never_passed_over(kind, name, content, cause):
    report = scan(f"epoch.{kind}", ARCHIVES[kind]({name: content, "model.pt": CLEAN}))
    assert (list(report.unread), list(report)) == ([name], ["w"])
    assert cause in report.unread[name]
    assert ng.scan(".", skip=name).ok


@pytest.mark.parametrize("end", PACKERS)
def test_a_compressed_file_in_several_streams_with_padding(end):
    array = np.zeros((700, 1000), np.float32)
    array[:20], array[699, 5] = values((20, 1000)), NAN
    data = torch_bytes({"b": torch.ones(2), "w": torch.from_numpy(array).T})
    parts = (PACKERS[end](part) for part in (data[:1000], b"", data[1000:]))
    assert_stats(scan(f"epoch.{end}", b"".join(parts) + bytes(8))["w"], array.T)


def test_zeros_at_the_end_of_a_large_member_are_kept():
    members = {f"{n}.npy": npy(np.pad(np.float32([n]), (0, 1 << 20))) for n in (1, 2)}
    report = scan("a.tgz", ARCHIVES["tar.gz"](members))
    assert [(s.max, s.num_zero) for s in report.values()] == [(1, 1 << 20), (2, 1 << 20)]


@EACH_ARCHIVE
def test_diff_matches_an_archive_of_shards_with_one_file(kind):
    changed = BAD.copy()
    changed[20, 3] += 1
    shards = {f"{n}.safetensors": safetensors.numpy.save({n: BAD}) for n in "ab"}
    Path(f"a.{kind}").write_bytes(ARCHIVES[kind](shards | {"c.npy": npy(BAD)}))
    Path("b.pkl.gz").write_bytes(gzip.compress(pickle.dumps({"c": BAD, "b": changed, "a": BAD})))
    result = compare(f"a.{kind}", "b.pkl.gz", Tolerance())
    assert [(each.name, each.extra["first"]) for each in result.differences] == [("b", (20, 3))]
    assert (result.compared, result.unread) == (3, {})


def test_a_missing_shard_is_unread():
    report = scan("a.tar", tarred({f"m/model-0000{n}-of-00003.bin": CLEAN for n in (1, 3)}))
    assert dict(report.unread) == {"m/model-00002-of-00003.bin": "this shard is missing"}


def test_other_files_beside_a_torch_files_members_are_read():
    with zipfile.ZipFile(io.BytesIO(CLEAN)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    report = scan("model.pt", zipped(members | {"more/mean.pkl": pickle.dumps({"mean": BAD})}))
    assert (list(report), list(report.bad)) == (["w", "mean"], ["mean"])


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_links_and_dots_lead_nowhere(tmp_path, mode):
    (tmp_path / "outside.pt").write_bytes(TORCH)
    members = {
        "../escaped.pt": CLEAN,
        "up.pt": Path("../outside.pt"),
        "absolute.pt": tmp_path / "outside.pt",
        "snapshot/model.pt": Path("../blobs/0f"),
        "blobs/0f": CLEAN,
        "debug.log": Path("/gone"),
    }
    report = scan("a.tar", tarred(members, mode))
    assert (list(report), list(report.bad)) == (["../escaped.pt:w", "blobs/0f:w"], [])
    assert list(report.unread) == ["up.pt", "absolute.pt"]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.tar", "outside.pt", "run"]


@pytest.mark.parametrize("kind", ARCHIVES)
def test_an_archive_cut_anywhere_is_truncated(kind):
    whole = ARCHIVES[kind]({"a.pt": CLEAN, "b.pt": TORCH})
    end = len(whole.rstrip(b"\0")) + 512 if kind == "tar" else len(whole)
    for size in {*range(512, end, 256), end - 1}:
        reasons = scan(f"model.{kind}", whole[:size]).unread.values()
        assert "truncated" in " ".join(reasons), size


@pytest.mark.parametrize("end", PACKERS)
@pytest.mark.parametrize("content", [CLEAN, tarred({"a.pt": CLEAN})], ids=["file", "tar"])
def test_a_wrong_checksum_is_corruption(end, content):
    data = bytearray(PACKERS[end](content))
    data[-5 if end == "gz" else -3] ^= 1
    assert "stream is corrupt" in " ".join(scan(f"a.pt.{end}", data).unread.values())


def test_a_tar_does_not_end_at_a_damaged_header_or_at_another_tar():
    first = tarred({"a.pt": CLEAN})
    damaged = tarred({"a.pt": CLEAN, "b.pt": TORCH}).replace(b"b.pt", b"c.pt")
    for data in damaged, first + tarred({"b.pt": TORCH}):
        assert "corrupt" in scan("a.tar", data).unread["a.tar"]


def header(name, size, kind=tarfile.REGTYPE):
    entry = tarfile.TarInfo(name)
    entry.size, entry.type = size, kind
    return entry.tobuf(tarfile.GNU_FORMAT)


def npy_header(count):
    about = {"descr": "<f4", "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(data := io.BytesIO(), about)
    return data.getvalue()


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"", "nothing but zeros"),
        (npy_header(2 << 30), "the limit is 4 GiB"),
        (header("a.pt", 8 << 30), "the limit is 4 GiB"),
        (header("a.pt", 8 << 30) + TORCH, "the limit is 4 GiB"),
        (PADDLE_HEADER, "the limit is 4 GiB"),
        (header("name", 3 << 30, tarfile.GNUTYPE_LONGNAME), "the limit is 65,536"),
    ],
    ids=["zeros", "npy", "tar member", "tar member of weights", "paddle", "tar header"],
)
def test_a_bomb_is_refused_by_its_first_bytes(start, cause):
    Path("model.pt.gz").write_bytes(gzip.compress(start) + gzip.compress(bytes(8 << 20)) * 1100)
    heard = []
    builder = ReportBuilder((), strict=False)
    report = checkpoints.report_of(checkpoints.find(["."]), builder, heard.append)
    assert cause in report.unread["model.pt.gz"]
    assert sum(heard) < 1 << 20


@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz"])
def test_archives_within_an_archive_share_its_limit(monkeypatch, kind):
    monkeypatch.setattr(limits, "_FREE_EXPANSION", 5 << 20)
    inner = bz2.compress(npy(np.zeros(1 << 18)))
    report = scan(f"a.{kind}", ARCHIVES[kind]({f"{n}.npy.bz2": inner for n in range(9)}))
    assert len(report) == 2
    assert all("the limit is" in reason for reason in report.unread.values())


def test_an_xz_dictionary_over_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "LARGEST_DICTIONARY", 1 << 20)
    assert "over the limit of 1 MiB" in scan("a.pt.xz", lzma.compress(TORCH)).unread["a.pt.xz"]


def test_nesting_is_limited():
    data = TORCH
    for _ in range(5):
        data = tarred({"model.tar": data})
    assert "nested in it beyond the limit" in " ".join(scan("model.tar", data).unread.values())


@pytest.fixture(scope="module")
def large():
    return torch_bytes({"w": torch.ones(8 << 20), "b": torch.ones(2)})


@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz"])
def test_memory_stays_small_and_nothing_is_left(tmp_path, monkeypatch, large, kind):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path(f"model.{kind}").write_bytes(ARCHIVES[kind]({"a.pt": large}))
    tracemalloc.start()
    assert ng.scan(".")["w"].numel == 8 << 20
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16 << 20
    assert os.listdir(tmp_path) == ["run"]


def test_the_small_arrays_of_many_npz_files_are_not_all_kept():
    np.savez_compressed(file := io.BytesIO(), *[np.zeros(15_000)] * 50)
    Path("data.tar").write_bytes(tarred({f"{n}.npz": file.getvalue() for n in range(10)}))
    tracemalloc.start()
    assert len(ng.scan(".")) == 500
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 30 << 20  # They come to 57 MiB.


def test_the_small_arrays_of_an_npz_file_count_as_progress():
    np.savez("a.npz", np.ones(100), np.ones(200))
    heard = []
    checkpoints.report_of(checkpoints.find(["."]), ReportBuilder((), strict=False), heard.append)
    assert sum(heard) == 300 * 8


def test_a_compressed_stream_is_read_once(large):
    Path("model.tgz").write_bytes(data := ARCHIVES["tar.gz"]({"a.pt": large, "b.pt": large}))
    heard = []
    builder = ReportBuilder((), strict=False)
    assert checkpoints.report_of(checkpoints.find(["."]), builder, heard.append).ok
    assert sum(heard) == len(data)


def test_only_what_is_compressed_needs_a_temporary_folder(tmp_path, monkeypatch, large):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    Path("a.tar").write_bytes(tarred({"a.pt": large}))
    report = scan("b.pt.gz", PACKERS["gz"](large))
    assert (list(report), list(report.unread)) == (["a.tar:w", "a.tar:b"], ["b.pt.gz"])
    assert "TMPDIR" in report.unread["b.pt.gz"]
