import copy
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import nanguard as ng
from support import INF, NAN, assert_stats, run_python, values

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def tensor(shape, *bad):
    return torch.from_numpy(values(shape, *bad))


def as_numpy(t):
    t = t.detach().resolve_conj().resolve_neg()
    return t.to(torch.complex128 if t.is_complex() else torch.float64).numpy()


DTYPES = "float16 bfloat16 float32 float64 complex32 complex64 complex128 float8_e5m2 float8_e4m3fn"


@pytest.mark.parametrize("name", [*DTYPES.split(), "float8_e4m3fnuz", "float8_e8m0fnu"])
def test_dtypes(name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    t = tensor((5, 7), ((3, 2), NAN)).to(getattr(torch, name))
    assert ng.stats(t).dtype == name
    assert_stats(ng.stats(t), as_numpy(t))
    assert (ng.all_finite(t), ng.all_finite(t[:3])) == (False, True)


LAYOUTS = {
    "transposed": lambda t: t.transpose(0, 3),
    "sliced": lambda t: t[1:, ::2, 1:4],
    "clean slice": lambda t: t[:1],
    "broadcast": lambda t: t[1:, 2:].expand(4, 1, 4, 5),
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "0-d": lambda t: t[1, 2, 3, 4],
    "empty": lambda t: t[:, :0],
    "overlapping": lambda t: t.flatten().unfold(0, 7, 2),
    "requires grad": lambda t: t.requires_grad_() * 2,
    "parameter": nn.Parameter,
    "conjugate": lambda t: torch.complex(t, t).conj(),
    "negated": lambda t: torch.complex(t, t).conj().imag,
    "subclass": lambda t: t.as_subclass(type("Image", (torch.Tensor,), {})),
    "zeros with no memory": lambda t: torch._efficientzerotensor(t.shape),
    "integers": lambda t: t.view(torch.int32),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    t = LAYOUTS[layout](tensor((2, 3, 4, 5), ((1, 2, 3, 4), NAN), ((1, 0, 2, 1), INF)))
    expected = as_numpy(t.clone())
    assert_stats(ng.stats(t), expected)
    assert ng.all_finite(t) == np.isfinite(expected).all()


SPARSE = {
    "coo": lambda t: t.to_sparse(),
    "hybrid": lambda t: t.to_sparse(1),
    "csr": lambda t: t.to_sparse_csr(),
    "csc": lambda t: t.to_sparse_csc(),
    "bsr": lambda t: t.to_sparse_bsr((2, 2)),
    "bsc": lambda t: t.to_sparse_bsc((2, 2)),
    "batched csc": lambda t: torch.stack([t.nan_to_num(1), t]).to_sparse_csc(),
}


@pytest.mark.parametrize("layout", SPARSE)
def test_a_sparse_tensor_is_its_values(layout):
    t = SPARSE[layout](tensor((4, 6), ((2, 5), INF), ((3, 3), NAN)).triu())
    dense = t.to_dense()
    stats = ng.stats(t)
    assert (stats.shape, stats.num_nan, stats.num_inf) == (dense.shape, 1, 1)
    assert list(stats.first_bad) == (~dense.isfinite()).nonzero()[0].tolist()
    assert not ng.all_finite(t)
    result, found = ng.unscale(t, 2.0)
    assert (found, result.layout, ng.unscale_(t, 4.0)) == (True, t.layout, True)
    torch.testing.assert_close(result.to_dense(), dense / 2, equal_nan=True)
    torch.testing.assert_close(t.to_dense(), dense / 4, equal_nan=True)


def test_a_sparse_embedding_gradient_is_unscaled():
    model = nn.Embedding(9, 2, sparse=True)
    model(torch.tensor([5, 1, 5])).sum().backward()
    assert not ng.unscale_(model, 4.0)
    assert model.weight.grad.to_dense()[[1, 5], 0].tolist() == [0.25, 0.5]


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors(layout):
    t = torch.nested.nested_tensor([tensor((2, 3)), tensor((4, 3), ((3, 1), NAN))], layout=layout)
    assert (ng.all_finite(t), ng.stats(t).numel, ng.stats(t).first_bad) == (False, 18, (1, 3, 1))
    assert torch.equal(ng.unscale(t, 2.0)[0].unbind()[0], tensor((2, 3)) / 2)


def test_opaque_layouts_are_read_by_value():
    assert ng.stats(tensor((3, 4), ((2, 1), NAN)).to_mkldnn()).first_bad == (2, 1)
    assert ng.stats(torch.quantize_per_tensor(torch.ones(3), 0.5, 0, torch.qint8)).mean == 1


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no float4")
def test_packed_float4_is_read_by_value():
    packed = torch.tensor([0x72], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert (ng.stats(packed).min, ng.stats(packed).max) == (1, 6)


def freed(offset):
    t = torch.ones(100)[offset:]
    t.untyped_storage().resize_(0)
    return t


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(3)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(3, device="meta"), "meta"),
        (lambda: freed(0), "freed"),
        (lambda: freed(10), "freed"),
        (fake, "fake"),
        (lambda: nn.UninitializedBuffer(), "lazy"),
    ],
    ids=["meta", "freed", "freed view", "fake", "lazy"],
)
def test_a_tensor_with_no_values_is_never_clean(make, cause):
    for call in (ng.all_finite, ng.stats, ng.check, lambda x: ng.unscale_(x, 2.0)):
        with pytest.raises(TypeError, match=cause):
            call(make())
    assert cause in ng.scan({"t": make()}).unread["t"]


def test_inside_vmap_and_grad_the_values_are_seen():
    seen = []
    inner = torch.func.grad(lambda x: (seen.append(ng.all_finite(x)), x.sum())[1])
    torch.vmap(inner)(tensor((3, 2), ((2, 1), NAN)))
    assert seen == [False]


def test_a_compiled_function_can_check():
    compiled = torch.compile(lambda x: ng.check(x.log()) + 1, backend="eager")
    assert compiled(torch.ones(2)).tolist() == [1, 1]
    with pytest.raises(ng.NonFiniteError):
        compiled(-torch.ones(2))


@pytest.mark.parametrize(
    "verdict",
    [
        lambda x: ng.all_finite({"nest": [x, 1.0], "model": nn.Tanh()}),
        lambda x: ng.stats(x).first_bad is None,
        lambda x: ng.scan([x]).ok,
        lambda x: not ng.unscale_(x, 2.0),
        lambda x: not ng.unscale(x, 2.0)[1],
    ],
    ids=["all_finite", "stats", "scan", "unscale_", "unscale"],
)
def test_a_compiled_function_can_make_every_other_call(verdict):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: verdict(x.log()), backend="eager")
    assert (compiled(torch.ones(2)), compiled(-torch.ones(2))) == (True, False)


def test_the_first_call_of_a_process_may_be_in_a_compiled_function():
    run_python("""
        import warnings, torch
        from nanguard import unscale_
        compiled = torch.compile(lambda x: unscale_(x, 2.0), backend="eager")
        warnings.simplefilter("error", UserWarning)
        assert (compiled(torch.ones(2)), compiled(torch.zeros(2).log())) == (False, True)
    """)


def trained():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.named_parameters())
    model(tensor((5, 3))).square().sum().backward()
    optimizer.step()
    return model, optimizer


def test_a_model_is_its_parameters_gradients_and_buffers():
    model, _ = trained()
    model[0].weight.grad[1, 2] = NAN
    gradients = {f"{name}.grad" for name, _ in model.named_parameters()}
    assert set(ng.scan(model)) == set(model.state_dict()) | gradients
    assert list(ng.scan(model).bad) == ["0.weight.grad"]
    assert ng.all_finite(model.parameters())


def test_an_optimizer_is_its_state():
    model, optimizer = trained()
    optimizer.state[model[1].bias]["exp_avg_sq"][0] = INF
    assert list(ng.scan(optimizer).bad) == ["state.1.bias.exp_avg_sq"]


@pytest.mark.parametrize("which", [0, 1])
def test_unscaling_a_model_or_optimizer_divides_gradients_only(which):
    pair = trained()
    weight = pair[0][0].weight
    before, gradient = weight.detach().clone(), weight.grad.clone()
    assert torch.equal(ng.unscale(pair[which], 8.0)[0]["0.weight.grad"], gradient / 8)
    assert not ng.unscale_(pair[which], 4.0)
    assert torch.equal(weight.grad, gradient / 4)
    with pytest.raises(ValueError, match="parameter"):
        ng.unscale_(pair[0].parameters(), 4.0)
    assert torch.equal(weight, before)


def test_autograd_learns_of_the_write():
    saved = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * saved).sum()
    ng.unscale_(saved, 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_inference_conjugate_and_negated_tensors_are_unscaled():
    with torch.inference_mode():
        inference = torch.full((2,), 4.0)
    x = [inference, torch.tensor([4 + 8j]).conj(), torch.tensor([4 + 8j]).conj().imag]
    expected = [[2, 2], [2 - 4j], [-4]]
    assert [t.tolist() for t in ng.unscale(x, 2.0)[0]] == expected
    ng.unscale_(x, 2.0)
    assert [t.tolist() for t in x] == expected


def test_gpt2_gradients_unscale_to_what_torch_gives():
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=999)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(999, (2, 16))
    output = model(tokens, labels=tokens, use_cache=False)
    (ng.check(output).loss * 1000).backward()
    expected, found = copy.deepcopy([p.grad for p in model.parameters()]), torch.zeros(1)
    torch._amp_foreach_non_finite_check_and_unscale_(expected, found, torch.tensor(1 / 1000))
    assert ng.unscale_(model, 1000) is bool(found) is False
    assert all(map(torch.equal, (p.grad for p in model.parameters()), expected))


def test_a_device_that_has_no_addresses_is_checked_by_its_own_operators():
    result = run_python("""
        import torch, torch._lazy.ts_backend, nanguard as ng, warnings
        warnings.simplefilter("always")
        torch._lazy.ts_backend.init()
        t = torch.tensor([4.0, float("nan")]).to("lazy")
        assert not ng.all_finite(t)
        assert (ng.stats(t).device, ng.stats(t).first_bad) == ("lazy:0", (1,))
        result, found = ng.unscale(t, 4.0)
        assert found and result.device == t.device and result.cpu()[0] == 1
        assert "[1]  4  [nan]" in str(ng.scan(t))
        assert ng.unscale_([t, t], 2.0) and t.cpu()[0] == 2
    """)
    assert "nanguard" not in result.stderr


def test_ordinary_tensors_give_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ng.scan(trained()).ok


def test_the_packed_weights_of_a_quantized_model_are_seen():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))
    assert ng.all_finite([model, model.state_dict()])
    model[0].set_weight_bias(model[0].weight(), torch.tensor([NAN, 1]))
    assert (ng.all_finite(model), ng.all_finite(model.state_dict())) == (False, False)


def test_a_view_of_a_parameter_is_a_parameter():
    with pytest.raises(ValueError, match="parameter"):
        ng.unscale_(nn.Linear(2, 2).weight.T, 2.0)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_check_reports_under_jit_trace():
    with pytest.raises(ng.NonFiniteError, match=r"tensor\[1\]"):
        torch.jit.trace(ng.check, torch.tensor([1, NAN]))


def test_an_empty_nested_tensor_is_unscaled():
    assert not ng.unscale(torch.nested.nested_tensor([]), 2.0)[1]


def test_the_cache_in_a_hugging_face_output_is_checked():
    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2))
    output = ng.check(model(torch.tensor([[1, 2]])))
    name = list(output)[-1]  # It differs between versions.
    output[name].layers[0].keys.data[0, 1, 0, 2] = NAN
    assert list(ng.scan(output).bad) == [f"{name}.layers.0.keys"]
