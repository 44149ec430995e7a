"""Lists of tensors on a device, which skip the frontend wherever they are plainly fine."""

import subprocess
import sys
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch

import nanguard as ng
from nanguard.base.errors import UnreadableError
from support import INF, NAN, assert_same_values, unscaled, values

pytestmark = pytest.mark.filterwarnings("error:nanguard")

DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64]
SIZES = [1, 3, 4096, 4097, 20_001]  # Around the kernels' tile of 16 KiB.


def put(array, device):
    raw = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape).to(device)


def get(tensor):
    flat = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return flat.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)


def full(device, *shape, value=8.0):
    return torch.full(shape, value).to(device)


def contents(*tensors):
    return [set(get(tensor).ravel().tolist()) for tensor in tensors]


@pytest.mark.parametrize("scale_on_device", [False, True])
def test_each_tensor_is_unscaled_and_its_neighbours_are_not(device, scale_on_device):
    arrays = [values(size + 4, dtype=dtype) for size in SIZES for dtype in DTYPES]
    wholes = [put(array, device) for array in arrays]
    scale = full(device, value=3.0) if scale_on_device else 3.0
    assert not ng.unscale_([whole[3:-1] for whole in wholes], scale)
    for array, whole in zip(arrays, wholes, strict=True):
        array[3:-1] = unscaled(array[3:-1], 3.0)
        assert_same_values(get(whole), array)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_bad_value_is_found_at_either_end_of_any_tensor_and_not_beyond(device, dtype):
    wholes = [put(values(size + 2, (0, NAN), (-1, INF), dtype=dtype), device) for size in SIZES]
    tensors = [whole[1:-1] for whole in wholes]
    assert ng.all_finite(tensors)
    for tensor in tensors:
        for end, bad in (tensor[:1], NAN), (tensor[-1:], -INF):
            end.fill_(bad)
            assert (ng.all_finite(tensors), bool(ng.unscale_(tensors, 1.0))) == (False, True)
            end.fill_(1)
    assert not ng.unscale_(tensors, 1.0)


def test_an_overflow_that_unscaling_makes_is_found(device):
    tensors = [full(device, 3), put(np.float16([1, 60_000]), device)]
    assert ng.unscale_(tensors, 0.5)
    assert contents(*tensors) == [{16}, {2, INF}]


LAYOUTS = {
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(1, 3),
    "gaps": lambda x: x[:, ::2],
    "one_long_axis": lambda x: x[:1, :1, :1],
    "no_axes": lambda x: x[1, 2, 3, 4],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, layout):
    tensors = [full(device, 2), LAYOUTS[layout](put(values((2, 3, 4, 5)), device))]
    expected = unscaled(get(tensors[1]), 3.0)
    assert not ng.unscale_(tensors, 3.0)
    assert_same_values(get(tensors[1]), expected)
    tensors[1][(-1,) * tensors[1].ndim].fill_(NAN)
    assert not ng.all_finite(tensors)


def test_the_gaps_in_a_view_are_neither_read_nor_written(device):
    whole = put(np.float32([8, NAN, 8, 8, 8]), device)
    assert ng.all_finite([full(device, 2), whole[::2]])
    assert not ng.unscale_([full(device, 2), whole[::2]], 2.0)
    assert_same_values(get(whole), np.float32([4, NAN, 4, 8, 4]))


def test_memory_that_is_listed_twice_is_unscaled_once(device):
    x, other = full(device, 4, 4), full(device, 3)
    assert not ng.unscale_([x, other, x, x.T, x.view(-1)], 2.0)
    assert contents(x, other) == [{4}, {4}]


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda x: x[2:], ValueError, "overlap"),
        (lambda x: x[3:4].view(torch.float16), ValueError, "overlap"),
        (lambda x: x[7:].expand(3), ValueError, "overlap"),
        (lambda x: torch.nn.Parameter(x[4:]), ValueError, "parameter"),
        (lambda x: torch.nn.Parameter(x[4:], requires_grad=False), ValueError, "parameter"),
        (lambda x: torch.nn.Parameter(x.detach(), False)[4:], ValueError, "parameter"),
        (lambda x: x[4:].detach().requires_grad_(), ValueError, "parameter"),
        (lambda x: x[4:].view(torch.int32), TypeError, "integers"),
        (lambda x: torch.empty(2, device="meta"), UnreadableError, "meta"),
        (lambda x: torch.empty(0, device="meta"), UnreadableError, "meta"),
    ],
)
def test_nothing_is_unscaled_if_one_tensor_cannot_be(device, wrong, error, message):
    x = full(device, 8)
    with pytest.raises(error, match=message):
        ng.unscale_([x[:4], wrong(x)], 2.0)
    assert ng.all_finite([x])
    assert contents(x) == [{8}]


def test_parameters_are_checked_and_a_models_gradients_are_unscaled(device):
    model = torch.nn.ParameterList([full(device, 3), full(device, 2, 2)])
    for parameter in model:
        parameter.grad = torch.full_like(parameter, 6)
    assert not ng.unscale_(model, 2.0)
    assert contents(*model, model[0].grad, model[1].grad) == [{8}, {8}, {3}, {3}]
    model[1].detach()[1, 1:].fill_(INF)
    assert (ng.all_finite([model[0]]), ng.all_finite(list(model))) == (True, False)


def test_none_and_empty_tensors_are_passed_over(device):
    x, empty = full(device, 3), full(device, 0, 2)
    assert ng.all_finite([None, empty])
    assert not ng.unscale_([None, empty], 2.0)
    assert not ng.unscale_([None, empty, x, x[3:], None], 2.0)
    assert contents(x) == [{4}]
    assert not ng.all_finite([None, empty, full(device, 1, value=NAN)])


def test_what_is_left_out_of_a_batch_is_still_checked(device):
    x, bits_of_nan = full(device, 3), put(np.int32([-1]), device)
    assert ng.all_finite([x, bits_of_nan, 1.0])
    for other in NAN, np.array([INF]), torch.tensor([NAN]), [full(device, 1, value=NAN)]:
        assert not ng.all_finite([x, bits_of_nan, other])


def test_a_sparse_gradient_among_dense_ones(device):
    x, sparse = full(device, 3), torch.tensor([0, 8, INF]).to_sparse()
    sparse = sparse if device == "sim" else sparse.to(device)  # That device has none.
    assert not ng.all_finite([x, sparse])
    assert ng.unscale_([x, sparse], 2.0)
    assert contents(x, sparse.to_dense()) == [{4}, {0, 4, INF}]


def free(tensor):
    """As FSDP frees a shard. The simulated device has no allocator."""
    if (storage := tensor.untyped_storage()).resizable():
        storage.resize_(0)
    else:
        storage._swap_data_ptr_(tensor.new_empty(0).untyped_storage())


def test_freed_storage_is_refused_though_it_was_checked_before(device):
    tensors = [full(device, 3), full(device, 5000)]
    assert ng.all_finite(tensors)
    assert not ng.unscale_(tensors, 2.0)
    free(tensors[1])
    for call in ng.all_finite, lambda x: ng.unscale_(x, 2.0):
        with pytest.raises(UnreadableError, match="freed"):
            call(tensors)
    assert contents(tensors[0]) == [{4}]


CHANGES = {
    "data": lambda x, new: setattr(x, "data", new),
    "set_": lambda x, new: x.set_(new),
    "swap": lambda x, new: torch.utils.swap_tensors(x, new),
    "longer": lambda x, new: x.resize_(5000).fill_(8)[-1:].fill_(NAN),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_tensor_is_followed_to_its_new_memory(device, change):
    tensors = [full(device, 2), full(device, 2)]
    old = tensors[1].new_empty(0).set_(tensors[1].untyped_storage())
    assert ng.all_finite(tensors)
    assert not ng.unscale_(tensors, 2.0)
    CHANGES[change](tensors[1], put(np.float32([8, NAN]), device))
    assert not ng.all_finite(tensors)
    assert ng.unscale_(tensors, 2.0)
    assert get(tensors[1])[0] == 4
    assert contents(tensors[0], old) == [{2}, {4}]


def test_the_same_address_may_come_to_hold_another_size_or_dtype(device):
    x = put(np.float16([8, 8, NAN, 8]), device)
    assert (ng.all_finite([x[:2]]), ng.all_finite([x[:3]])) == (True, False)
    assert ng.all_finite([x.view(torch.bfloat16)[:3]])
    assert not ng.unscale_([x[:2]], 2.0)
    assert not ng.unscale_([x[:1]], 2.0)
    assert not ng.unscale_([x[:1]], 4.0)
    assert_same_values(get(x), np.float16([0.5, 4, NAN, 8]))


def test_a_scale_on_the_device_is_read_anew_at_each_call(device):
    x, scale = full(device, 3), full(device, value=2.0)
    assert not ng.unscale_([x], scale)
    assert not ng.unscale_([x], scale.fill_(4))
    assert contents(x) == [{1}]


@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        (lambda device: -1, ValueError),
        (lambda device: NAN, ValueError),
        (lambda device: 1e-300, ValueError),
        (lambda device: "2", TypeError),
        (lambda device: full(device, 2), ValueError),
        (lambda device: torch.empty((), device="meta"), UnreadableError),
    ],
)
def test_nothing_is_unscaled_by_a_scale_that_cannot_be_used(device, wrong, error):
    x = full(device, 3)
    with pytest.raises(error, match="scale"):
        ng.unscale_([x], wrong(device))
    for scale in 2, np.float32(2), torch.tensor(2.0):
        assert not ng.unscale_([x], scale)
    assert contents(x) == [{1}]


def test_negated_views_keep_their_sign(device):
    x, scale = full(device, 3), torch._neg_view(full(device, value=-2.0))
    assert not ng.unscale_([full(device, 1), torch._neg_view(x)], 2.0)
    assert not ng.unscale_([x], scale)
    assert contents(x) == [{2}]


def test_a_scale_inside_the_list_is_read_before_it_is_overwritten(device):
    tensors = [full(device, 3, value=2.0), full(device, 50_000)]
    assert not ng.unscale_(tensors, tensors[0][1])
    assert contents(*tensors) == [{1}, {4}]


def test_inference_tensors_among_others(device):
    with torch.inference_mode():
        made_there = full(device, 3)
    tensors = [full(device, 3), made_there]
    assert not ng.unscale_(tensors, 2.0)
    with torch.inference_mode():
        assert not ng.unscale_(tensors, 2.0)
        assert ng.all_finite(tensors)
    assert contents(*tensors) == [{2}, {2}]


def test_autograd_learns_of_the_write(device):
    x = full(device, 3)
    product = torch.nn.Parameter(full(device, 3)) * x
    assert not ng.unscale_([full(device, 1), x], 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.grad_fn._saved_other  # noqa: B018


def test_a_hook_on_tolist_does_not_hear_of_a_check(device, monkeypatch):
    """A trace has one."""
    x, heard, tolist = full(device, 3, value=NAN), [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: heard.append(x) or tolist(x))
    assert (ng.all_finite([x]), ng.stats(x).num_nan, len(heard)) == (False, 3, 0)


COMPILED = {
    "all_finite": lambda x, _: ng.all_finite([x.log(), x]),
    "unscale_": lambda x, _: not ng.unscale_([x.log()], 2.0),
    "unscale": lambda x, _: not ng.unscale([x.log()], 2.0)[1],
    "an optimizer": lambda _, optimizer: not ng.unscale_(optimizer, 1.0),
}


@pytest.mark.parametrize("call", COMPILED)
def test_a_compiled_function_gets_each_calls_own_answer(device, call):
    torch.compiler.reset()
    compiled = torch.compile(COMPILED[call], backend="eager")
    optimizer = torch.optim.SGD([weight := torch.nn.Parameter(full(device, 2))])
    answers = []
    with warnings.catch_warnings(record=True, action="always") as heard:
        for value in 1.0, NAN, 2.0:
            weight.grad = full(device, 2, value=value)
            answers.append(compiled(weight.grad, optimizer))
    assert answers == [True, False, True]
    assert [str(each.message) for each in heard if each.category is UserWarning] == []


@pytest.mark.parametrize("call", ["all_finite", "unscale_", "unscale"])
def test_a_whole_graph_is_refused_with_the_reason(device, call):
    torch.compiler.reset()
    x = full(device, 2)
    has_reasons = torch.__version__ >= "2.8"
    with pytest.raises(RuntimeError, match="leave out fullgraph" if has_reasons else "disable"):
        torch.compile(COMPILED[call], backend="eager", fullgraph=True)(x, None)
    assert COMPILED[call](x, None)


def test_the_first_call_of_all_may_be_in_a_compiled_function():
    """nanguard's modules are then imported under the compiler's eye."""
    program = """
import torch, nanguard as ng
calls = lambda x: ng.all_finite([x.log()]), lambda x: not ng.unscale_([x.log()], 2.0)
for compiled in (torch.compile(call, backend="eager") for call in calls):
    assert (compiled(torch.ones(2)), compiled(-torch.ones(2))) == (True, False)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
