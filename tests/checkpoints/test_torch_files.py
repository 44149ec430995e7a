"""Files from torch.save, torch.jit.save and torch.distributed.checkpoint."""

import os
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import nanguard as ng
from nanguard.cli import main
from support import INF, NAN, assert_stats, run_python, values
from support.writers import mlp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def source(shape=(12, 10)):
    return torch.from_numpy(values(shape, ((7, 3), NAN), ((2, 8), -INF), ((1, 1), 0)))


def as_numpy(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return (tensor.to(torch.complex128) if tensor.is_complex() else tensor.double()).numpy()


def rezip(path, change=lambda name, data: (name, data), method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path) as old:
        members = [change(name, old.read(name)) for name in old.namelist()]
    with zipfile.ZipFile(path, "w", method) as new:
        for name, data in filter(None, members):
            with new.open(name, "w", force_zip64=True) as file:
                file.write(data)


def deflated(state, path):
    torch.save(state, path)
    rezip(path, lambda name, data: ("a/b c/" + name.partition("/")[2], data))


SAVERS = {
    "zip": torch.save,
    "protocol 5": lambda state, path: torch.save(state, path, pickle_protocol=5),
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "deflated zip64": deflated,
    "pickle.dump": lambda state, path: path.write_bytes(pickle.dumps(state)),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("saver", SAVERS)
def test_views_and_dtypes(path, saver):
    base = source()
    pair = torch.complex(source(), base.flip(0))
    state = {
        "whole": base,
        "tied": base.detach(),
        "offset": base[5:, 2:],
        "transposed": base.T,
        "permuted": base.view(3, 4, 10).permute(2, 0, 1)[1::2],
        "expanded": base[7].view(1, 10, 1).expand(3, 10, 5),
        "overlapping": base.view(-1).unfold(0, 30, 2),
        "scalar": base[7, 3],
        "empty": base[12:],
        "conjugate": pair.conj(),
        "negated": pair.conj().imag.clone()._neg_view(),
    }
    names = ["float16", "bfloat16", "float64", "int16", "bool"]
    if saver != "pickle.dump":
        names += ["float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "complex32", "uint16"]
    state |= {name: base.to(getattr(torch, name)).T for name in names}
    SAVERS[saver](state, path)
    report = ng.scan(path)
    assert (list(report), dict(report.unread)) == (list(state), {})
    for name, tensor in state.items():
        assert report[name].dtype == str(tensor.dtype).removeprefix("torch.")
        assert_stats(report[name], as_numpy(tensor))


def test_a_big_endian_archive(path):
    def swap(name, data):
        if "/data/" in name:
            return name, np.frombuffer(data, "u2").byteswap().tobytes()
        return name, b"big" if name.endswith("byteorder") else data

    torch.save({"w": source().bfloat16()}, path)
    rezip(path, swap, zipfile.ZIP_STORED)
    assert_stats(ng.scan(path)["w"], as_numpy(torch.load(path)["w"]))
    assert ng.scan(path)["w"].num_nan == 1


def test_huge_views_of_a_small_storage(path):
    expanded = torch.tensor([1.0, NAN]).expand(10**6, 10**6, 2)
    overlapping = torch.zeros(10**6).as_strided((500_000, 500_000), (1, 1))
    torch.save({"expanded": expanded, "overlapping": overlapping}, path)
    report = ng.scan(path)
    assert (report["expanded"].num_nan, report["expanded"].first_bad) == (10**12, (0, 0, 1))
    assert "the limit is 4 GiB" in report.unread["overlapping"]


@pytest.mark.parametrize("saver", ["zip", "legacy", "pickle.dump"])
def test_a_transposed_tensor_is_not_loaded_into_memory(path, saver):
    SAVERS[saver]({"w": torch.ones(4096, 4096).T}, path)
    tracemalloc.start()
    assert ng.scan(path)["w"].numel == 4096**2
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16 << 20


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.to_sparse(),
        lambda x: x.view(3, 4, 10).to_sparse(2),
        lambda x: x.to_sparse_csr(),
        lambda x: x.to_sparse_csc(),
        lambda x: x.to_sparse_bsr((2, 5)),
        lambda x: x.to_sparse_bsc((3, 2)),
        lambda x: (x + 9).view(6, 2, 10).to_sparse_csc(),
    ],
)
def test_sparse_tensors(path, convert):
    tensor = convert(source())
    torch.save({"w": tensor}, path)
    stats, dense = ng.scan(path)["w"], tensor.to_dense()
    assert (stats.shape, stats.num_nan, stats.num_inf) == (dense.shape, 1, 1)
    assert list(stats.first_bad) == (~dense.isfinite()).nonzero()[0].tolist()


def test_quantized_tensors_are_judged_by_the_values_they_stand_for(path):
    weights, scales = torch.from_numpy(values((4, 6))), torch.linspace(0.01, 0.1, 6).double()
    zeros = torch.arange(6)
    state = {
        "tensor": torch.quantize_per_tensor(weights, 0.05, 3, torch.qint8),
        "channel": torch.quantize_per_channel(weights, scales, zeros, 1, torch.quint8),
        "nibbles": torch.quantize_per_tensor(weights, 0.25, 8, torch.quint4x2),
    }
    scales = torch.tensor([0.1, 0.1, NAN, 0.1, 0.1, 0.1]).double()
    integers = torch.ones(4, 6, dtype=torch.int8)
    state["bad"] = torch._make_per_channel_quantized_tensor(integers, scales, zeros, 1)
    torch.save(state, path)
    report = ng.scan(path)
    assert list(report.bad) == ["bad"]
    for name, tensor in state.items():
        assert report[name].max == pytest.approx(np.nanmax(tensor.dequantize().numpy()))
    assert (report["bad"].num_nan, report["bad"].first_bad) == (4, (0, 2))


class Tagged(torch.Tensor):
    pass


class Hollow(torch.Tensor):
    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2,))

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def test_subclasses_nested_and_meta_tensors(path):
    tagged, parameter = source().as_subclass(Tagged), nn.Parameter(torch.ones(2))
    parameter.main_grad = source()
    rows = [torch.ones(2, 10), source()]
    nibbles = torch.tensor([0x72, 0xF0], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    state = {
        "tagged": tagged,
        "parameter": parameter,
        "nested": torch.nested.nested_tensor(rows),
        "jagged": torch.nested.nested_tensor(rows, layout=torch.jagged),
        "nibbles": nibbles,
        "meta": torch.empty(3, device="meta"),
        "hollow": Hollow(),
        "storage": source().untyped_storage(),
    }
    torch.save(state, path)
    report = ng.scan(path)
    bad = {name.partition(".")[0] for name in report.bad}
    assert bad == {"tagged", "parameter", "nested", "jagged"}
    assert ("parameter.main_grad" in report.bad, "parameter" in report.bad) == (True, False)
    assert (report["nested"].first_bad, report["nested"].numel) == ((1, 2, 8), 140)
    assert_stats(report["nibbles"], np.array([1, 6, 0, -6]))
    assert list(report.unread) == ["meta", "hollow", "storage"]


@pytest.mark.parametrize("saver", ["zip", "legacy"])
def test_a_whole_module_has_the_names_of_its_state_dict(path, saver):
    model = nn.ModuleDict({"a": mlp(), "b": nn.ModuleList([nn.Linear(4, 4), nn.LSTM(4, 4)])})
    model["again"] = model["b"][0]
    model.register_buffer("mask", torch.tensor([0, -INF]))
    model.gate = nn.Parameter(torch.tensor([0, -INF]))
    SAVERS[saver](model, path)
    report = ng.scan(path)
    assert set(report) == set(model.state_dict())
    assert (list(report.bad), list(report.notes)) == (["gate"], ["mask"])


def test_the_constants_of_a_traced_function(path):
    constant = source()
    torch.jit.trace(lambda x: x + constant, torch.ones(10), check_trace=False).save(str(path))
    assert_stats(ng.scan(path)["constants.0"], constant.numpy())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda name, data: None if name.endswith("data/0") else (name, data), "missing"),
        (lambda name, data: (name, data[:-4] if name.endswith("data/0") else data), "truncated"),
        (lambda name, data: (name, data.replace(b"FloatStorage", b"NovelStorage")), "dtype"),
    ],
)
def test_a_damaged_tensor_does_not_stop_the_others(path, change, cause):
    torch.save({"first": torch.ones(3), "second": source().half()}, path)
    rezip(path, change)
    report = ng.scan(path)
    assert (cause in report.unread["first"], list(report.bad)) == (True, ["second"])


def test_archives_end_to_end_are_not_judged_by_the_last(path):
    with open(path, "wb") as file:
        torch.save(source(), file)
        torch.save(torch.ones(3), file)
    assert "end to end" in ng.scan(path).unread["model.pt"]


TWO_RANKS = """
import os, numpy as np, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import torch._dynamo
rank = int(bool(child := os.fork()))
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
whole, mesh = torch.from_numpy(np.load("whole.npy")), init_device_mesh("cpu", (2,))
state = {
    name: DTensor.from_local(whole.chunk(2, axis)[rank].clone(), mesh, [Shard(axis)])
    for axis, name in enumerate(["rows", "columns"])
}
dcp.save({"model": state, "extra": np.array([np.inf, 1])}, checkpoint_id="step-5")
torch.save(state, f"rank{rank}.pt")
dist.destroy_process_group()
os._exit(os.waitpid(child, 0)[1] if child else 0)
"""


def test_a_distributed_checkpoint_from_two_ranks(tmp_path):
    whole, folder = source().numpy(), tmp_path / "step-5"
    np.save(tmp_path / "whole.npy", whole)
    run_python(TWO_RANKS, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
    for given in (folder, folder / ".metadata", list(folder.glob("*.distcp"))[:1]):
        report = ng.scan(given)
        assert (sorted(report.bad), dict(report.unread)) == (sorted(report), {})
        assert sorted(report) == ["extra", "model.columns", "model.rows"]
        assert_stats(report["model.rows"], whole)
        assert_stats(report["model.columns"], whole)
    assert "step-5:model.rows" in ng.scan(tmp_path).bad
    assert_stats(ng.scan(tmp_path / "rank1.pt")["rows"], whole[6:])

    state = {"model": {"rows": whole, "columns": whole}, "extra": np.array([INF, 1])}
    torch.save(state, tmp_path / "one.pt")
    assert main(["diff", str(folder), str(tmp_path / "one.pt")]) == 0

    os.truncate(folder / "__0_0.distcp", 100)
    assert "__0_0.distcp, and it is truncated" in ng.scan(folder).unread["model.rows"]
    (folder / "__0_0.distcp").unlink()
    report = ng.scan(folder)
    assert (list(report.unread), report["model.rows"].num_nan) == (["__0_0.distcp"], 1)
    (folder / ".metadata").unlink()
    assert "missing" in ng.scan(folder).unread[".metadata"]
