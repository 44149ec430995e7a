"""Floats that a file keeps as something else."""

import pickle

import flax.serialization
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import nanguard as ng
from support import NAN, import_bitsandbytes, values


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_bad", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_bitsandbytes_is_judged_by_its_scales_and_not_its_codes(tmp_path, is_bad, nested):
    bnb = import_bitsandbytes()
    layer = bnb.nn.Linear4bit(
        128, 128, quant_type="nf4", compress_statistics=nested, quant_storage=torch.bfloat16
    )
    weight = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
    weight[0, 5] = NAN if is_bad else 1
    layer.load_state_dict({"weight": weight, "bias": torch.zeros(128)})
    safetensors.torch.save_file(layer.to("cpu").state_dict(), tmp_path / "model.safetensors")
    report = ng.scan(tmp_path)
    assert list(report.bad) == ["weight.nested_offset" if nested else "weight.absmax"] * is_bad
    assert not report.unread


@pytest.mark.parametrize(
    ("name", "largest", "is_unread"),
    [
        ("fc.weight_scale", 255, True),
        ("fc.weight_scale", 254, False),
        ("proj_scales", 255, True),
        ("gray_scale", 255, False),
    ],
)
def test_a_uint8_scale_of_255_is_unread(tmp_path, name, largest, is_unread):
    tensors = {name: np.uint8([127, largest]), "proj_blocks": np.full((2, 16), 255, np.uint8)}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    assert list(ng.scan(tmp_path).unread) == [name] * is_unread


@pytest.mark.parametrize(
    "hidden",
    [flax.serialization.to_bytes({"dense": {"kernel": values(99, (1, NAN))}}), [1.0, NAN]],
    ids=["flax", "list"],
)
def test_floats_outside_the_arrays_of_a_pickle_are_unread(tmp_path, hidden):
    state = {"params": hidden, "mean": values(3), "losses": [0.5, 0.25], "best": NAN}
    (tmp_path / "state.pkl").write_bytes(pickle.dumps(state))
    assert list(ng.scan(tmp_path).unread) == ["params"]


def test_a_history_of_metrics_in_a_torch_file_may_have_nan(tmp_path):
    torch.save({"w": torch.ones(2), "val_loss": [NAN, 0.5]}, tmp_path / "model.pt")
    assert ng.scan(tmp_path).ok


def test_a_consolidated_tensordict_is_unread(tmp_path):
    tensordict = pytest.importorskip("tensordict")
    torch.save(tensordict.TensorDict({"w": torch.tensor([NAN])}).consolidate(), tmp_path / "a.pt")
    assert "TensorDict" in ng.scan(tmp_path).unread["a.pt"]
