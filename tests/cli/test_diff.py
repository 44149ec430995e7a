import json
import pickle
import tracemalloc

import gguf
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn

import nanguard as ng
from nanguard.cli import main
from nanguard.compare import values as by_value
from support import INF, NAN, values
from support.writers import quantize, ramp, save_gguf


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def diff(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(["diff", *arguments])
        text = capsys.readouterr().out
        assert main(["diff", "--json", *arguments]) == status
        data = json.loads(capsys.readouterr().out)
        assert (data["version"], data["ok"]) == (1, status == 0)
        assert all(each["name"] in text for each in data["differences"][:20])
        return status, data

    return run


def summary(data):
    return [(each["name"], each["kind"]) for each in data["differences"]]


def train(log, mode="float32", *, steps=2, change=None, scale=1024.0, boost=1.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))
    inputs, labels = boost * torch.randn(8, 16), torch.randint(4, (8,))
    if change is not None:
        change(model)
    if mode == "half":
        model, inputs = model.half(), inputs.half()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, enabled=mode == "scaled")
    dtype = torch.bfloat16 if mode == "bfloat16" else torch.float16
    with ng.trace(model, log=log, level="warn"):
        for _ in range(steps):
            with torch.autocast("cpu", dtype, enabled=mode not in ("float32", "half")):
                loss = nn.functional.cross_entropy(model(inputs), labels) * 0.25
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return log


@pytest.mark.parametrize("mode", ["float32", "float16", "bfloat16", "half", "scaled"])
def test_casts_and_loss_scaling_are_no_difference(diff, mode):
    a, b = train("a.jsonl"), train("b.jsonl", mode)
    with open(a) as file:
        count = sum('"type": "op"' in line for line in file)
    for status, data in (diff(a, b), diff(b, a)):
        assert (status, data["compared"]) == (0, count)


def test_the_history_that_a_guard_adds_to_a_traces_log_is_no_difference(diff):
    a, b = train("a.jsonl"), train("b.jsonl")
    columns = {"steps": [0], "loss": [1.0], "gradient": [None], "rate": [0.1]}
    with open(b, "a") as file:
        print(json.dumps({"version": 1, "type": "history", "optimizer": 0, **columns}), file=file)
    status, data = diff(a, b)
    assert (status, data["compared"]) == (0, diff(a, a)[1]["compared"])


def test_a_tighter_tolerance_shows_the_rounding(diff):
    _, data = diff(train("a"), train("b", "float16"), "--rtol", "1e-6", "--atol", "0")
    assert [(each["kind"], each["module"]) for each in data["differences"]] == [("drift", "0")]


def test_the_first_op_that_overflows_is_named(diff):
    def heavy(model):
        model[3].weight.data.fill_(30_000)

    status, data = diff(train("a", change=heavy), train("b", "float16", change=heavy))
    first = data["differences"][0]
    assert (status, first["kind"], first["op"], first["module"]) == (1, "nonfinite", "addmm", "3")
    assert (first["step"], first["file"], first["a"]["num_inf"]) == (0, __file__, 0)
    assert "the largest float16 is 65504" in first["detail"]


def test_a_cast_that_overflows_is_the_place_though_one_run_lacks_it(diff):
    _, data = diff(train("a", boost=5e4), train("b", "float16", boost=5e4))
    first = data["differences"][0]
    assert (first["kind"], first["op"], first["a"]) == ("nonfinite", "to_copy", None)


def test_a_loss_scale_that_overflows_is_found_in_the_backward_pass(diff):
    _, data = diff(train("a"), train("b", "scaled", scale=2.0**30))
    assert (data["differences"][0]["kind"], data["differences"][0]["phase"]) == (
        "nonfinite",
        "backward",
    )


def test_drift_is_placed_in_the_layer_that_changed(diff):
    _, data = diff(train("a"), train("b", "float16", change=lambda m: m[1].weight.data.mul_(1.2)))
    assert (data["differences"][0]["kind"], data["differences"][0]["module"]) == ("drift", "1")


def test_a_run_that_stops_early_differs(diff):
    status, data = diff(train("a", steps=3), train("b"))
    assert (status, [(d["kind"], d["step"]) for d in data["differences"]]) == (1, [("only_a", 2)])


@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        (lambda x: x * 1e-5 * 1e-5, ["range"]),
        (lambda x: x.masked_fill(x < 2, torch.finfo(x.dtype).min).softmax(0), []),
        (lambda x: torch.empty_like(x).zero_() + x, []),
    ],
    ids=["underflow", "mask", "empty"],
)
def test_underflow_is_out_of_range_and_a_mask_is_not(diff, function, kinds):
    for log, x in (("a", torch.arange(1.0, 5)), ("b", torch.arange(1.0, 5).half())):
        with ng.trace(log=log):
            function(x)
    assert [each["kind"] for each in diff("a", "b")[1]["differences"]] == kinds


def test_a_cast_to_another_format_and_layout_is_no_difference(diff, tmp_path):
    state = {"w": torch.from_numpy(values((5, 7), ((1, 1), 1e-9))), "n": torch.arange(3)}
    torch.save({"state_dict": {"w": state["w"].T.contiguous().T, "n": state["n"]}}, "a.ckpt")
    (tmp_path / "b").mkdir()
    safetensors.torch.save_file({"w": state["w"].half()}, "b/model-00001-of-00002.safetensors")
    safetensors.torch.save_file({"n": state["n"].int()}, "b/model-00002-of-00002.safetensors")
    np.savez_compressed("c.npz", w=np.asfortranarray(state["w"], ">f8"), n=state["n"])
    for pair in (("a.ckpt", "b"), ("b", "c.npz"), ("c.npz", "a.ckpt")):
        status, data = diff(*pair)
        assert (status, data["compared"]) == (0, 2)
    assert summary(diff("a.ckpt", "b", "--rtol", "1e-6")[1]) == [("w", "drift")]


def test_each_kind_of_difference_between_checkpoints(diff, monkeypatch):
    monkeypatch.setattr(by_value, "_REGION", 16)
    monkeypatch.setattr(by_value, "_BLOCK", 5)
    base = values((6, 7))
    a = {
        "same": values(3, (0, NAN), (1, INF)),
        "swapped": base,
        "nan": base,
        "large": np.float32([1, 1e5]),
        "clamped": np.float32([1, 1e5]),
        "tiny": np.float32([1e-9, 1e-9]),
        "count": np.int64([2**60]),
        "shape": base,
        "gone": base,
    }
    b = {name: array for name, array in a.items() if name != "gone"} | {
        "swapped": base[[0, 1, 2, 3, 5, 4]],
        "nan": values((6, 7), ((3, 6), NAN), ((5, 0), -INF)),
        "large": np.float16([1, INF]),
        "clamped": np.float16([1, 65504]),
        "tiny": np.float16([0, 0]),
        "count": np.int64([2**60 + 1]),
        "shape": base.T.copy(),
        "new": base,
    }
    np.savez("a.npz", **a)
    safetensors.numpy.save_file(b, "b.safetensors")
    status, data = diff("a.npz", "b.safetensors")
    kinds = ["drift", *["nonfinite"] * 2, "range", "range", "drift", "shape", "only_a", "only_b"]
    assert (status, summary(data)) == (1, list(zip([*a, "new"][1:], kinds, strict=True)))
    swapped, nan, large, *_ = data["differences"]
    assert (swapped["count"], swapped["first"]) == (14, [4, 0])
    assert swapped["largest_difference"] == np.abs(np.float64(base[4]) - base[5]).max()
    assert (nan["count"], nan["first"]) == (2, [3, 6])
    assert "too large for float16" in large["detail"]


def test_quantized_and_sparse_tensors(diff, tmp_path):
    weights, encoded = ramp(shape=(4, 64)), quantize("Q8_0")
    error = np.abs(gguf.dequantize(encoded[0], gguf.GGMLQuantizationType.Q8_0) - weights).max()
    path = str(save_gguf(tmp_path, {"w": encoded}))
    np.savez("a.npz", **{"w": weights, "output_norm.weight": ramp(shape=(5,))})
    assert diff("a.npz", path, "--rtol", "0", "--atol", str(1.01 * error))[0] == 0
    assert diff("a.npz", path, "--rtol", "0", "--atol", str(0.99 * error))[0] == 1
    torch.save({"w": torch.eye(3).to_sparse()}, "a.pt")
    torch.save({"w": torch.eye(3).flip(0).to_sparse()}, "b.pt")
    assert summary(diff("a.pt", "b.pt")[1]) == [("w.indices", "drift")]


def test_a_vast_expanded_tensor_is_refused(diff):
    torch.save({"w": torch.ones(1).expand(10**12)}, "a.pt")
    assert "the limit is" in diff("a.pt", "a.pt")[1]["unread"]["w"]


def test_tensors_are_not_loaded_into_memory(diff, tmp_path):
    array = np.ones((8192, 4096), np.float32)
    np.save("a.npy", array)
    array[-1, -1] = 2
    (tmp_path / "b.pkl").write_bytes(pickle.dumps(array))
    tracemalloc.start()
    assert main(["diff", "a.npy", "b.pkl"]) == 1
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < array.nbytes / 2


def test_what_is_unread_is_not_called_missing(diff, tmp_path):
    np.savez("a.npz", w=values(3))
    (tmp_path / "b.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    status, data = diff("a.npz", "b.pt")
    assert (status, data["differences"], "LFS" in data["unread"]["B: b.pt"]) == (2, [], True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("log a.npy", "two of one kind"),
        ("log gone", "No such file"),
        ("log idle", "holds no ops"),
        ("log other", "no op in common"),
        ("log odd", "not as a trace writes it"),
        ("run a.npy", "several checkpoints"),
    ],
)
def test_what_cannot_be_compared(capsys, tmp_path, arguments, cause):
    x = torch.ones(2)
    for name, function in (("log", x.exp), ("other", x.sin), ("idle", list)):
        with ng.trace(log=name):
            function()
    (tmp_path / "odd").write_text('{"version": 1, "type": "op"}\n')
    (tmp_path / "run").mkdir()
    for name in ("a", "run/step_1", "run/step_2"):
        np.save(name, values(2))
    assert main(["diff", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("extra", [{}, {"step": torch.tensor(1.0)}])
def test_weights_are_matched_whatever_lies_beside_them(diff, extra):
    good, bad = {"w": torch.ones(2)}, {"w": torch.tensor([1, NAN])}
    moments = {str(number): torch.ones(2) for number in range(5)}
    torch.save({"optimizer": moments, "ema": good, "model": bad, **extra}, "a.pt")
    torch.save({**good, **extra}, "b.pt")
    torch.save({"optim": moments, "state_dict": good, **extra}, "c.pt")
    for other in "b.pt", "c.pt":
        first = diff("a.pt", other)[1]["differences"][0]
        assert (first["kind"], first["name"]) == ("nonfinite", "w")


def test_an_unknown_file_in_a_folder_is_unread_unless_both_have_the_same(tmp_path, diff):
    for side in "ab":
        (tmp_path / side).mkdir()
        np.savez(f"{side}/model.npz", w=values(3))
        values(64).tofile(f"{side}/extra.rec")
        (tmp_path / side / "train.log").write_text(f"run {side}\n")
    assert diff("a", "b")[0] == 0
    values(64, (3, NAN)).tofile("b/extra.rec")
    status, data = diff("a", "b")
    assert (status, list(data["unread"]), data["compared"]) == (
        2,
        ["A: extra.rec", "B: extra.rec"],
        1,
    )
