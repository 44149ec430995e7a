"""A folder of checkpoints, and --fits."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import nanguard as ng
from nanguard.cli import main
from nanguard.devices.formats import FORMATS
from support import INF, NAN, values


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(tmp_path, names):
    """A name that ends in ! is of a file with a NaN."""
    for name in names.split():
        path = tmp_path / name.rstrip("!")
        path.parent.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file({"w": values(3, *[(0, NAN)] * name.endswith("!"))}, path)


def scanned(capsys, *arguments):
    main(["scan", "--json", *arguments])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("files", "order", "last_clean"),
    [
        ("step_9.pt step_10.pt step_100.pt!", None, "step_10.pt"),
        ("b-loss=0.9-step=5.pt a-loss=0.1-step=70.pt", None, "a-loss=0.1-step=70.pt"),
        ("epoch=3-step=400.ckpt epoch=10-step=1100.ckpt! last.ckpt! best.ckpt", None, "epoch=3"),
        ("epoch=0-step=90.ckpt epoch=1-step=10.ckpt last.ckpt", None, "last.ckpt"),
        ("model_0999.pth model_1000.pth! model_final.pth!", None, "model_0999.pth"),
        ("run/500/w.bin! run/1000/w.bin!", "run/500 run/1000", None),
        (
            "model_5.pt adam_optim_5.pt model_10.pt adam_optim_10.pt!",
            "model_5.pt model_10.pt",
            "model_5",
        ),
        (
            "checkpoint-500/m-00001-of-00002.bin checkpoint-500/m-00002-of-00002.bin "
            "checkpoint-1000/m.bin checkpoint-1000/global_step1000/rank_0.pt! m.bin",
            "checkpoint-500 checkpoint-1000 m.bin",
            "checkpoint-500",
        ),
        ("model_1_0.93.pt model_2_0.45.pt model_3_0.21.pt!", None, "model_2"),
        ("m_90_val_acc_0.91.pt m_100_val_acc_0.2.pt", None, "m_100"),
        ("weights.01-0.93.pt weights.02-0.45.pt", None, "weights.02"),
        ("step_500.pt step_1k.pt step_1.5k.pt step_2k.pt!", None, "step_1.5k"),
        ("5_net_G.pth 10_net_G.pth", None, "10"),
        (
            "ckpt_1/model_1.bin ckpt_1/model_2.bin ckpt_2/model_1.bin! ckpt_2/model_2.bin",
            "ckpt_1 ckpt_2",
            "ckpt_1",
        ),
        ("ckpt-1/model.bin ckpt-1/optimizer.pt ckpt-2/optimizer.pt", "ckpt-1 ckpt-2", "ckpt-1"),
        ("0/ckpt-9.pt 0/ckpt-10.pt! 1/ckpt-9.pt 1/ckpt-10.pt!", None, "1/ckpt-9.pt"),
    ],
)
def test_checkpoints_are_in_step_order(tmp_path, capsys, files, order, last_clean):
    write(tmp_path, files)
    data = scanned(capsys, ".")
    names = (order or files).replace("!", "").split()
    assert [each["name"] for each in data["checkpoints"]] == names
    assert data["last_clean"] == (last_clean and next(n for n in names if n.startswith(last_clean)))
    assert str(ng.Report.from_json(data)) == str(ng.scan("."))


@pytest.mark.parametrize(
    "files",
    [
        "model-00001-of-00002.safetensors model-00002-of-00002.safetensors",
        "consolidated.00.pth consolidated.01.pth",
        "rng_state_0.pth rng_state_1.pth model.bin",
        "mp_rank_00/model.pt mp_rank_01/model.pt",
        "layer_01-model_00-model_states.pt layer_02-model_00-model_states.pt",
        "text_encoder/model.bin text_encoder_2/model.bin text_encoder_3/model.bin",
        "1_Pooling/model.bin 2_Dense/model.bin",
        "model.bin model_1.bin model_2.bin random_states_0.pkl",
        "step_5_rank0.pt step_5_rank1.pt",
        f"blobs/0ba12{'f' * 59} blobs/7ba9{'e' * 60}",
    ],
)
def test_the_pieces_of_one_checkpoint_are_not_a_series(tmp_path, capsys, files):
    write(tmp_path, files)
    assert "checkpoints" not in scanned(capsys, ".")


def test_one_line_each_and_an_unread_checkpoint_is_not_clean(tmp_path, capsys):
    write(tmp_path, "step_1.pt step_2.pt step_3.pt!")
    (tmp_path / "step_4.pt").touch()
    (tmp_path / "last.pt").symlink_to("step_3.pt")
    np.save("step_5.npy", np.arange(3))
    assert main(["scan", "."]) == 2
    lines = capsys.readouterr().out.splitlines()
    verdicts = ["clean", "clean", "NaN or Inf", "unread", "no weights", "NaN or Inf"]
    assert all(verdict in line for verdict, line in zip(verdicts, lines[3:9], strict=True))
    assert lines[-1] == "The last clean checkpoint is step_2.pt"


def test_checkpoints_given_one_by_one_and_a_skipped_one(tmp_path, capsys):
    write(tmp_path, "ckpt-9/w.pt ckpt-10/w.pt ckpt-11/w.pt!")
    paths = "ckpt-10", "ckpt-11", "ckpt-9"
    assert scanned(capsys, *paths)["last_clean"] == "ckpt-10"
    assert scanned(capsys, *paths, "--skip", "ckpt-10")["last_clean"] == "ckpt-9"


def steps(*contents):
    return " ".join(
        f"ckpt-{step}/{name}" for step, names in enumerate(contents, 1) for name in names.split()
    )


WHOLE, RANKS = "model.pt optimizer.pt", "rank_0.pt rank_1.pt rank_2.pt"


@pytest.mark.parametrize(
    ("files", "last_clean", "lacks"),
    [
        (steps(RANKS, "rank_0.pt rank_2.pt"), "ckpt-1", "ckpt-1/rank_1.pt"),
        (steps(RANKS, *["rank_1.pt rank_2.pt"] * 2), "ckpt-1", "ckpt-1/rank_0.pt"),
        (steps(WHOLE, "model.pt"), "ckpt-1", "ckpt-1/optimizer.pt"),
        (steps(*[WHOLE] * 4, *["model.pt"] * 3), "ckpt-4", "ckpt-4/optimizer.pt"),
        (steps(*["model.pt"] * 5, WHOLE, WHOLE, "model.pt"), "ckpt-7", "ckpt-7/optimizer.pt"),
        (steps("policy.pt value.pt", "policy.pt"), "ckpt-1", "ckpt-1/value.pt"),
        (steps("G.pt D.pt", "G.pt D.pt", "G.pt"), "ckpt-2", "ckpt-2/D.pt"),
        (steps("global_step1/a.pt b.pt", "b.pt"), "ckpt-1", "ckpt-1/global_step1/a.pt"),
        (steps(WHOLE) + " last/model.pt", "ckpt-1", "ckpt-1/optimizer.pt"),
        (steps(RANKS) + " final/rank_0.pt final/rank_1.pt", "ckpt-1", "ckpt-1/rank_2.pt"),
        ("model_9.pt optim_9.pt model_10.pt", "model_9.pt", "optim_9.pt"),
        ("m_9.pdparams m_9.pdopt m_10.pdparams", "m_9.pdparams", "m_9.pdopt"),
        ("step1_rank0.pt step1_rank1.pt step2_rank0.pt", "step1_rank0.pt", "step1_rank1.pt"),
        (steps(WHOLE, WHOLE, *["model.pt"] * 3), "ckpt-2", "ckpt-2/optimizer.pt"),
        (steps(WHOLE, *["model.pt"] * 9), "ckpt-1", "ckpt-1/optimizer.pt"),
        (steps(*["model.pt"] * 3, WHOLE, "model.pt"), "ckpt-4", "ckpt-4/optimizer.pt"),
        (steps(WHOLE + " ema.pt", WHOLE, WHOLE), "ckpt-1", "ckpt-1/ema.pt"),
        (steps("a.pt logit_scale.pt", "a.pt"), "ckpt-1", "ckpt-1/logit_scale.pt"),
        (steps("a.pt pred_head.pt", "a.pt", "a.pt"), "ckpt-1", "ckpt-1/pred_head.pt"),
        (steps(*[WHOLE + " samples/0.pt"] * 2, WHOLE), "ckpt-2", "ckpt-2/samples/0.pt"),
        ("test_D_step1.pt test_G_step1.pt test_G_step2.pt", "test_D_step1.pt", "test_D_step1.pt"),
        (steps("model.pt", "other.pt"), "ckpt-1", "ckpt-1/model.pt"),
        (steps(WHOLE, "model.pt optimizer.pt.tmp"), "ckpt-1", "ckpt-1/optimizer.pt"),
        (steps(WHOLE, "model.pt ema.pt"), "ckpt-1", "ckpt-1/optimizer.pt"),
        (steps("optimizer.pt", "model.pt"), None, "ckpt-1/optimizer.pt"),
        (steps(WHOLE, WHOLE) + " final/model.pt", "ckpt-2", "ckpt-2/optimizer.pt"),
        (steps(WHOLE, WHOLE) + " ckpt-3-best/model.pt", "ckpt-2", "ckpt-2/optimizer.pt"),
    ],
)
def test_a_checkpoint_that_lacks_a_file_is_not_the_last_clean_one(
    tmp_path, capsys, files, last_clean, lacks
):
    write(tmp_path, files)
    data = scanned(capsys, ".")
    newest = data["checkpoints"][-1]
    assert (newest["verdict"], newest["lacks"]) == ("incomplete", [lacks])
    assert (data["last_clean"], data["ok"]) == (last_clean, True)
    assert f"no file like {lacks}" in str(ng.Report.from_json(data))


@pytest.mark.parametrize(
    "files",
    [
        steps("model.pt", "model.pt") + " final/model.pt",
        "best_step1.pt m_step1.pt m_step2.pt",
        "samples_step_1.pt step_2.pt",
        steps("noise.pt", WHOLE, WHOLE),
        steps("pytorch_model.bin", "model-00001-of-00001.safetensors"),
        steps(WHOLE, WHOLE + " ema.pt", WHOLE),
        steps(*[WHOLE, WHOLE + " eval_predictions.pt samples/0.pt"] * 2, WHOLE),
        steps("model.pt", "model.pt", WHOLE),
        steps("global_step1/a.pt b.pt", "global_step2/a.pt b.pt"),
        steps("model.bin", "model.bin", "model.safetensors"),
        "model_1.pt model_2.pt model_final.pt",
        "m_step1_loss=0.5.pt opt_step1.pt m_step2_loss=nan.pt opt_step2.pt",
    ],
)
def test_what_runs_do_on_purpose_is_not_a_lack(tmp_path, capsys, files):
    write(tmp_path, files)
    data = scanned(capsys, ".")
    assert data["last_clean"] == data["checkpoints"][-1]["name"]


@pytest.mark.parametrize(
    "files",
    [
        "step_1.pt samples_step_2.pt samples_step_3.pt",
        "step_1.pt final_predictions.pt",
        "step_1/model.pt final_eval/predictions.npy",
        "step_1/model.pt step_1/optimizer.pt step_300/batch.pt",
    ],
)
def test_a_by_product_alone_is_not_a_checkpoint(tmp_path, capsys, files):
    write(tmp_path, files)
    first, *others = (data := scanned(capsys, "."))["checkpoints"]
    assert {each["verdict"] for each in others} == {"empty"}
    assert data["last_clean"] == first["name"]


@pytest.mark.parametrize(
    ("arrays", "verdict"),
    [
        ({"w": np.ones(0)}, "empty"),
        ({"w": np.ones(0), "buffer": np.ones(1)}, "empty"),
        ({"w": np.ones(0), "bias": np.ones(90), "gain": np.ones(90)}, "empty"),
        ({}, "incomplete"),
        ({"buffer": np.ones(1)}, "incomplete"),
        ({"a": np.ones((5, 10)), "b": np.ones((5, 10)), "placeholder": np.ones(0)}, "clean"),
        ({"w": np.ones((9, 10))}, "clean"),
    ],
)
def test_every_rank_must_have_its_values(tmp_path, capsys, arrays, verdict):
    for step in 1, 2:
        (tmp_path / f"ckpt-{step}").mkdir()
        for rank in 0, 1:
            content = arrays if (step, rank) == (2, 1) else {"w": np.ones((10, 10))}
            safetensors.numpy.save_file(content, f"ckpt-{step}/rank_{rank}.safetensors")
    assert [each["verdict"] for each in scanned(capsys, ".")["checkpoints"]] == ["clean", verdict]


def test_a_run_that_only_ever_saved_its_buffers_has_no_clean_checkpoint(capsys):
    for step in 1, 2:
        np.savez(f"step_{step}.npz", w=np.ones(0), buffer=np.ones(4))
    assert scanned(capsys, ".")["last_clean"] is None


@pytest.mark.parametrize("text", ["", '{"global_step": 2, "log_history": [{"loss": 0.'])
@pytest.mark.parametrize(("step", "last_clean"), [(1, "ckpt-2"), (2, "ckpt-1")])
def test_unfinished_settings_make_a_step_incomplete(tmp_path, capsys, text, step, last_clean):
    write(tmp_path, steps(WHOLE, WHOLE))
    for each in 1, 2:
        (tmp_path / f"ckpt-{each}/trainer_state.json").write_text(text if each == step else "{}\n")
    data, name = scanned(capsys, "."), f"ckpt-{step}/trainer_state.json"
    assert data["checkpoints"][step - 1]["lacks"] == [name]
    assert (data["last_clean"], data["ok"]) == (last_clean, True)
    assert f"only part, or nothing, of {name}" in str(ng.Report.from_json(data))
    assert scanned(capsys, ".", "--skip", "*.json")["last_clean"] == "ckpt-2"


@pytest.mark.parametrize(("sizes", "last_clean"), [([199, 199], "ckpt-2"), ([100] * 3, "ckpt-1")])
def test_fewer_shards_are_enough_if_they_hold_as_much(tmp_path, capsys, sizes, last_clean):
    for step, shards in (1, [100] * 4), (2, sizes):
        (tmp_path / f"ckpt-{step}").mkdir()
        for rank, size in enumerate(shards):
            np.savez(f"ckpt-{step}/rank_{rank}.npz", w=np.ones(size))
    assert scanned(capsys, ".")["last_clean"] == last_clean


def test_the_trainers_state_is_expected_unless_it_is_skipped(tmp_path, capsys):
    write(tmp_path, steps(WHOLE, WHOLE))
    for name in "trainer_state.json", "eval_results.json", "README.md":
        (tmp_path / "ckpt-1" / name).write_text("{}")
    assert scanned(capsys, ".")["checkpoints"][1]["lacks"] == ["ckpt-1/trainer_state.json"]
    assert scanned(capsys, ".", "--skip", "*.json")["last_clean"] == "ckpt-2"


@pytest.mark.parametrize(
    ("beside", "emptied", "last_clean"),
    [
        ("", [2], "ckpt-1"),
        ("optimizer.pt dataloader.pt", [2], "ckpt-1"),
        ("optimizer.pt", [1, 2], None),
        ("zero_pp_rank_0_mp_rank_00_optim_states.pt", [1, 2], "ckpt-2"),
        ("zero_pp_rank_0_mp_rank_00_optim_states.pt", [2], "ckpt-1"),
    ],
)
def test_weights_with_no_values_are_no_weights(tmp_path, capsys, beside, emptied, last_clean):
    write(tmp_path, steps(*[f"adapter_model.safetensors {beside}"] * 2))
    empty = {"lora_A": np.ones(0, np.float32), "lora_B": np.ones(0, np.float32)}
    for step in emptied:
        safetensors.numpy.save_file(empty, f"ckpt-{step}/adapter_model.safetensors")
    assert scanned(capsys, ".")["last_clean"] == last_clean


@pytest.mark.parametrize(
    ("unknown", "verdicts"),
    [
        ("data/1.rec data/2.rec batch_7.rec cache.rec", "clean clean"),
        ("ckpt-2/extra.rec", "clean unread"),
        ("ckpt-1/extra.rec", "unread clean"),
        ("ckpt-3/model.rec", "clean clean unread"),
        ("extra_step_2.rec", "clean unread"),
    ],
)
def test_an_unknown_file_spoils_only_its_own_step(tmp_path, capsys, unknown, verdicts):
    write(tmp_path, steps("model.pt", "model.pt"))
    for name in unknown.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        values(64).tofile(name)
    data = scanned(capsys, ".")
    assert [each["verdict"] for each in data["checkpoints"]] == verdicts.split()
    assert sorted(data["unread"]) == sorted(unknown.split())
    assert scanned(capsys, ".", "--skip", "*.rec")["last_clean"] == "ckpt-2"


def test_a_link_to_a_checkpoint_does_not_take_its_name(tmp_path, capsys):
    write(tmp_path, steps("model.pt", "model.pt"))
    (tmp_path / "best").symlink_to("ckpt-2")
    assert scanned(capsys, ".")["last_clean"] == "ckpt-2"


NARROW = [n for n, f in FORMATS.items() if f.kind == "float" and f.size <= 2 and n[-3:] != "fnu"]


@pytest.mark.parametrize("name", [n for n in NARROW if not FORMATS[n].always_finite])
def test_fits_agrees_with_a_real_cast_at_every_boundary(capsys, name):
    dtype = FORMATS[name].dtype
    largest, tiny = (
        np.array(getattr(ml_dtypes.finfo(dtype), k)) for k in ("max", "smallest_subnormal")
    )
    below = (largest.view(f"u{dtype.itemsize}") - 1).view(dtype)
    edges = np.float32([1.5 * float(largest) - 0.5 * float(below), float(tiny) / 2, float(tiny)])
    cases = np.concatenate([edges, np.nextafter(edges, 0), -np.nextafter(edges, np.float32(INF))])
    np.savez("a.npz", **{str(number): case for number, case in enumerate(cases)})
    with np.errstate(all="ignore"):
        cast = cases.astype(dtype).astype(np.float64)
    expected = {
        str(number): {"overflow": int(value != 0), "flushed": int(value == 0), "nonzero": 1}
        for number, value in enumerate(cast)
        if value == 0 or not np.isfinite(value)
    }
    assert scanned(capsys, "a.npz", "--fits", name)["fits"]["tensors"] == expected


def test_fits_lists_only_what_overflows_or_mostly_flushes(capsys):
    arrays = {
        "large": np.array([1, 7e4], ">f4"),
        "tiny": [1e-9, 1e-9, 1, 0, 0, 0],
        "some_tiny": [1e-9, 1, 1],
        "mask": [0, -INF],
        "count": [10**6],
    }
    np.savez("a.npz", **arrays)
    assert main(["scan", "a.npz", "--fits", "fp16"]) == 0
    listed = capsys.readouterr().out.partition("2 tensors would not fit float16")[2]
    assert [line.split()[0] for line in listed.splitlines()[3:]] == ["large", "tiny"]
    assert main(["scan", "a.npz", "--fits", "bfloat16"]) == 0
    assert "Every tensor fits bfloat16" in capsys.readouterr().out
    assert main(["scan", "a.npz", "--fits", "int8"]) == 2
    assert "must be one of float32, float16" in capsys.readouterr().err


def test_a_loss_of_nan_in_a_name_does_not_hide_its_number(tmp_path, capsys):
    for name in "weights.02-0.51.npz", "weights.03-nan.npz":
        np.savez(tmp_path / name, w=values(4))
    assert [each["step"] for each in scanned(capsys, ".")["checkpoints"]] == [2, 3]


def test_the_largest_value_is_not_a_count_of_steps(capsys):
    for step in 100, 200:
        tensors = {"w": np.float32([0.5, -step / 100]), "state.0.step": np.array(step, "f")}
        safetensors.numpy.save_file(tensors, f"step_{step}.safetensors")
    assert [each["largest"] for each in scanned(capsys, ".")["checkpoints"]] == [1, 2]


@pytest.mark.parametrize(("sizes", "earlier"), [((1, 2, 9e4, 8e4), 2), ((0, 1, 30, 900), None)])
def test_a_clean_checkpoint_that_has_blown_up_is_pointed_out(capsys, sizes, earlier):
    for step, size in enumerate(sizes, 1):
        safetensors.numpy.save_file({"w": np.float32([0, size])}, f"step_{step}.safetensors")
    assert main(["scan", "."]) == 0
    _, found, rest = " ".join(capsys.readouterr().out.split()).partition("But its largest value")
    assert rest.startswith(f" is 40000 times that of step_{earlier}.") if earlier else not found
