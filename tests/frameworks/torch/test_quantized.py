"""Weights that are codes and scales."""

import pytest
import torch
from torch import nn

import nanguard as ng
from support import INF, NAN, import_bitsandbytes


def source(first):
    torch.manual_seed(0)
    layer = nn.Linear(128, 128)
    layer.weight.data[0, 0] = first
    return layer


def four_bit(first, **options):
    layer = import_bitsandbytes().nn.Linear4bit(128, 128, quant_type="nf4", **options)
    layer.load_state_dict(source(first).state_dict())
    return layer.to("cpu")


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("first", [NAN, INF])
def test_four_bit_scales(nested, first):
    assert ng.all_finite(four_bit(0.1, compress_statistics=nested))
    layer = four_bit(first, compress_statistics=nested)
    scales = "quant_state.offset" if nested else "quant_state.absmax"
    report, state = ng.scan(layer), layer.state_dict()
    assert scales in report.bad
    assert len([name for name in report if name.endswith("absmax")]) == 1 + nested
    for x in layer, layer.weight, layer.parameters(), state, dict(state):
        assert not ng.all_finite(x)
    assert not ng.scan(dict(state)).ok
    with pytest.raises(ng.NonFiniteError):
        ng.check(dict(state))
    with pytest.raises(TypeError, match="scales"):
        ng.stats(layer.weight)


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float16, torch.float32])
def test_packed_codes_are_not_floats(storage):
    layer = four_bit(0.1, quant_storage=storage)
    assert not layer.weight.data.isfinite().all()
    state = layer.state_dict()
    for x in layer, layer.weight, list(layer.parameters()), state, {"model": dict(state)}:
        assert ng.all_finite(x)
        assert ng.scan(x).ok
        assert ng.check(x) is x
    assert ng.stats(layer.weight).dtype == "uint8"
    with pytest.raises(TypeError, match="integers"):
        ng.unscale(layer.weight, 2.0)


def test_unscale_leaves_the_scales_alone():
    layer = four_bit(0.1, compress_statistics=False)
    before = layer.weight.quant_state.absmax.clone()
    layer.bias.grad = torch.full((128,), 4.0)
    ng.unscale_(layer, 2.0)
    assert layer.bias.grad[0] == 2
    assert torch.equal(layer.weight.quant_state.absmax, before)


def test_eight_bit_scales_before_and_after_they_move():
    layer = import_bitsandbytes().nn.Linear8bitLt(128, 128, has_fp16_weights=False)
    layer.load_state_dict(source(0.1).state_dict())
    layer = layer.to("cpu")
    assert list(ng.scan(layer)) == ["weight", "bias", "weight.SCB"]
    layer.weight.SCB[3] = NAN
    assert list(ng.scan(layer).bad) == ["weight.SCB"]
    layer(torch.ones(1, 128))
    assert list(ng.scan(layer).bad) == ["state.SCB"]


@pytest.mark.parametrize("scheme", ["Int8WeightOnly", "Float8WeightOnly", "IntxWeightOnly"])
def test_torchao(scheme):
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(source(0.1))
    quantization.quantize_(model, getattr(quantization, f"{scheme}Config")())
    assert ng.all_finite(model)
    model[0].weight.scale.view(-1)[1] = NAN
    for x in model, model.state_dict():
        assert list(ng.scan(x).bad) == ["0.weight.scale"]
    with pytest.raises(TypeError, match="'w'"):
        ng.unscale({"w": model[0].weight}, 2.0)


def wrapper(inner):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            raise AssertionError

        def __tensor_flatten__(self):
            return ["inner"], None

    tensor = torch.Tensor._make_wrapper_subclass(Wrapper, (2,), dtype=torch.float32)
    tensor.inner = inner
    return tensor


def test_a_wrapper_is_its_inner_tensors_unless_its_floats_are_hidden():
    assert list(ng.scan({"w": wrapper(wrapper(torch.tensor([NAN])))}).bad) == ["w.inner.inner"]
    assert "packed" in ng.scan({"w": wrapper(torch.ones(8, dtype=torch.uint8))}).unread["w"]


def test_a_subclass_is_read_with_its_attributes():
    class Scaled(torch.Tensor):
        pass

    tensor = torch.ones(2).as_subclass(Scaled)
    tensor.scale = torch.tensor(NAN)
    report = ng.scan({"w": tensor})
    assert (list(report), list(report.bad)) == (["w", "w.scale"], ["w.scale"])
