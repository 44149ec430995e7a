"""Files of many small tensors, which are read in bundles, and what a scan reads of any file."""

import collections
import gc
import io
import itertools
import json
import os
import pickle
import pickletools
import sys
import zipfile

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

import nanguard as ng
from nanguard.checkpoints import limits, scanning, zip_directory
from nanguard.checkpoints.pickle import unpickling
from nanguard.checkpoints.pickle.records import Global, Record, Reference
from nanguard.checkpoints.stream import in_memory
from nanguard.cli import main
from support.mutate import with_member
from support.scans import normal, reasons

SHAPES = [(), (3,), (2, 3), (1, 2, 3), (2, 1, 2, 2), (0,), (300,)]
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.float64, torch.float8_e5m2]
SAVERS = {"a.pt": torch.save, "a.safetensors": safetensors.torch.save_file}


def state_dict(count):
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(SHAPES[n % 7], generator=generator) * 4 for n in range(count))
    state = {f"layers.{n}.é": each.to(DTYPES[n % 5]) for n, each in enumerate(values)}
    state["layers.100.é"][1, 2] = torch.nan
    return state


def assert_true_of(report, tensors):
    assert dict(report.unread) == {}
    assert report.keys() == tensors.keys()
    for name, tensor in tensors.items():
        values, stats = tensor.detach().double().numpy(), report[name]
        finite, bad = values[np.isfinite(values)], np.argwhere(~np.isfinite(values))
        assert (f"torch.{stats.dtype}", stats.shape) == (str(tensor.dtype), values.shape)
        assert (stats.numel, stats.num_nan) == (values.size, np.isnan(values).sum())
        assert stats.first_bad == (tuple(bad[0]) if len(bad) else None)
        assert (name in report.bad) == bool(len(bad))
        if finite.size:
            assert (stats.min, stats.max) == (finite.min(), finite.max())
            assert stats.mean == pytest.approx(finite.mean(), abs=1e-5)


@pytest.mark.parametrize("name", SAVERS)
def test_each_of_many_tensors_has_its_own_figures(tmp_path, name):
    SAVERS[name](state := state_dict(900), tmp_path / name)
    assert_true_of(ng.scan(tmp_path / name), state)
    del state["layers.100.é"]
    assert_true_of(ng.scan(tmp_path / name, skip="layers.100"), state)


@pytest.mark.parametrize("name", SAVERS)
def test_the_limits_count_each_of_many_tensors(tmp_path, monkeypatch, name):
    SAVERS[name](state_dict(400), tmp_path / name)
    monkeypatch.setattr(limits, "MOST_TENSORS", 300)
    assert len(ng.scan(tmp_path / name)) == 300
    assert "over the limit of 300 tensors" in reasons(tmp_path / name)


def test_a_name_is_known_to_occur_twice_however_far_apart(tmp_path):
    safetensors.torch.save_file(state_dict(900), path := tmp_path / "a.safetensors")
    header = json.loads(path.read_bytes()[8:].partition(b"}}")[0] + b"}}")
    first, *_, last = (name.encode() for name in header if len(name) == len("layers.100.é"))
    path.write_bytes(path.read_bytes().replace(last, first))
    assert "a name occurs twice" in reasons(path)


def test_a_damaged_storage_among_many_is_the_only_one_unread(tmp_path):
    torch.save(state_dict(200), path := tmp_path / "a.pt")
    whole = path.read_bytes()
    path.write_bytes(with_member(whole, "data/120", lambda data: data[:-1]))
    assert list(ng.scan(path).unread) == ["layers.120.é"]
    at = zipfile.ZipFile(io.BytesIO(whole)).getinfo("a/data/150").header_offset
    path.write_bytes(whole[:at] + b"X" + whole[at + 1 :])
    assert list(ng.scan(path).unread) == ["layers.150.é"]


def test_a_scale_that_may_be_nan_is_unread_in_a_damaged_file_too(tmp_path):
    state = {"up.weight_scale": torch.full((3,), 255, dtype=torch.uint8)}
    (path := tmp_path / "a.safetensors").write_bytes(safetensors.torch.save(state) + b"more")
    assert list(ng.scan(path).unread) == ["up.weight_scale", "a.safetensors"]


def saved_pickle(state):
    torch.save(state, file := io.BytesIO())
    return zipfile.ZipFile(file).read("archive/data.pkl")


def spelled_out(value):
    if type(value) is Record:
        return value.maker, spelled_out([value.args, value.state, value.items, value.flat_pairs])
    if type(value) in (tuple, list):
        return type(value)(map(spelled_out, value))
    if type(value) is Reference:
        return "reference", spelled_out(value.id)
    return value.name if type(value) is Global else value


@pytest.fixture(params=["cpu", "cuda"])
def saved_from(request, monkeypatch):
    """torch makes the name of a GPU anew for each storage, so that pickle does not share it."""
    if request.param == "cuda":
        index = itertools.cycle([0, 0, 11])
        monkeypatch.setattr(torch.serialization, "location_tag", lambda _: f"cuda:{next(index)}")


@pytest.mark.usefixtures("saved_from")
def test_phrases_give_what_their_instructions_give_one_by_one():
    data = saved_pickle([state_dict(120), torch.nn.Parameter(torch.ones(70_000)[300:])])
    puts = [arg for op, arg, _ in pickletools.genops(data) if op.name == "LONG_BINPUT"]
    gets = b"".join(b"j" + index.to_bytes(4, "little") for index in puts)
    # Every entry in the memo is asked for, as no pickle of torch's does.
    source = in_memory(data[:-1] + b"(" + gets + b"e.")
    by_phrases = unpickling.load_saved(source)
    assert by_phrases[0].flat_pairs[-1].phrase is not None
    assert spelled_out(by_phrases) == spelled_out(unpickling.load(source).value)


@pytest.mark.usefixtures("saved_from")
def test_each_instruction_of_a_phrase_counts_towards_the_limit(monkeypatch):
    data = saved_pickle(state_dict(120))
    count = len(list(pickletools.genops(data)))
    monkeypatch.setattr(limits, "MOST_INSTRUCTIONS", count)
    assert len(unpickling.load_saved(in_memory(data)).flat_pairs) == 240
    monkeypatch.setattr(limits, "MOST_INSTRUCTIONS", count - 1)
    with pytest.raises(TypeError, match="longer than the limit"):
        unpickling.load_saved(in_memory(data))


@pytest.mark.parametrize("most_in_32_bits", [10, zipfile.ZIP64_LIMIT])
@pytest.mark.parametrize("comment", [b"", b"a comment"])
def test_a_zip_directory_is_read_as_zipfile_reads_it(monkeypatch, most_in_32_bits, comment):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", most_in_32_bits)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.comment = comment
        archive.writestr("a", b"")
        archive.writestr("é/b", bytes(500), zipfile.ZIP_DEFLATED)
        archive.writestr("c", bytes(50))
    fields = zip_directory.Listed._fields
    theirs = [tuple(getattr(i, name) for name in fields) for i in zipfile.ZipFile(file).infolist()]
    assert zip_directory.read(in_memory(file.getvalue()))[0] == theirs


def views(matrix):
    return {
        "whole": matrix,
        "transposed": matrix.T,
        "left": matrix[:, :100],
        "right": matrix[:, 100:],
        "parameter": torch.nn.Parameter(matrix),
        "row": matrix[7],
        "corners": matrix[:: len(matrix) - 1, 0],
    }


def test_views_of_one_storage_each_have_their_own_figures(tmp_path, small_chunks):
    tensors = views(torch.from_numpy(normal((12, 110), ((7, 105), np.nan), ((9, 3), np.inf))))
    torch.save(tensors, tmp_path / "a.pt")
    assert_true_of(ng.scan(tmp_path / "a.pt"), tensors)


def test_a_file_that_shrinks_leaves_unread_only_what_it_lost(tmp_path, monkeypatch):
    tensors = {f"w{n:03}": torch.ones(4) for n in range(50)}
    safetensors.torch.save_file(tensors, path := tmp_path / "a.safetensors")
    measured = scanning.measuring.measured

    def after_shrinking(*args):
        os.truncate(path, path.stat().st_size - 20)
        return measured(*args)

    monkeypatch.setattr(scanning.measuring, "measured", after_shrinking)
    assert list(ng.scan(path).unread) == ["w048", "w049"]


@pytest.mark.parametrize("thresholds", [(700, 10, 10), (123, 4, 5), (0, 10, 10)])
def test_the_garbage_collector_is_left_as_it_was(tmp_path, thresholds):
    def interrupt(name):
        raise KeyboardInterrupt

    np.save(path := tmp_path / "a.npy", np.ones(3))
    before = gc.get_threshold()
    gc.set_threshold(*thresholds)
    try:
        assert ng.scan(path).ok
        assert gc.get_threshold() == thresholds
        with pytest.raises(KeyboardInterrupt):
            scanning.scan(ng.checkpoints.find([path]).files[0], interrupt, None)
        assert gc.get_threshold() == thresholds
    finally:
        gc.set_threshold(*before)


def as_tensors(arrays):
    return collections.OrderedDict((k, torch.from_numpy(v)) for k, v in arrays.items())


def write_gguf(path, arrays):
    writer = gguf.GGUFWriter(path, "llama")
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_shared(path, arrays):
    tensors = as_tensors(arrays)
    halves = {f"{name}.half": tensor[1:] for name, tensor in tensors.items()}
    torch.save({**tensors, **halves, **views(tensors["large"])}, path)


def write_run(folder, arrays):
    for step in (1, 2):
        (folder / f"checkpoint-{step}").mkdir(parents=True)
        torch.save(as_tensors(arrays), folder / f"checkpoint-{step}" / "model.pt")


WRITERS = {
    "a.safetensors": lambda path, x: safetensors.torch.save_file(as_tensors(x), path),
    "a.pt": lambda path, x: torch.save(as_tensors(x), path),
    "legacy.pt": lambda path, x: torch.save(
        as_tensors(x), path, _use_new_zipfile_serialization=False
    ),
    "shared.pt": write_shared,
    "a.npy": lambda path, x: np.save(path, x["large"]),
    "records.npy": lambda path, x: np.save(path, x["large"].view("f4,f4")),
    "a.npz": lambda path, x: np.savez(path, **x),
    "compressed.npz": lambda path, x: np.savez_compressed(path, **x),
    "a.pkl": lambda path, x: path.write_bytes(pickle.dumps(x["large"])),
    "a.gguf": write_gguf,
    "run": write_run,
}


def bytes_read():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])


@pytest.mark.skipif(sys.platform != "linux", reason="the count is in /proc")
@pytest.mark.parametrize("value", [0.0, np.nan])
@pytest.mark.parametrize("name", WRITERS)
def test_no_tensor_is_read_twice(tmp_path, capsys, name, value):
    arrays = {f"small{n}": normal(2000, (5, value)) for n in range(40)}
    arrays["large"] = normal((600, 1000), ((400, 500), value))
    WRITERS[name](path := tmp_path / name, arrays)
    size = sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file())
    main(["scan", "--json", "--fits", "float16", str(path)])  # For what it imports.
    for options in ([], ["--fits", "float16"]):
        before = bytes_read()
        assert main(["scan", "--json", *options, str(path)]) == (value != 0)
        # A header is read in blocks, and a file's first bytes tell its format.
        assert 0.95 * size < bytes_read() - before < size + (100 << 10)
