import numpy as np
import paddle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import nanguard as ng
from support import INF, NAN, assert_same_values, unscaled, values

LAST_ELEMENTS = {
    "one clean": [1.0],
    "one with NaN": [NAN],
    "one with Inf": [INF],
    "several clean": [1.0, 2.0, 3.0],
    "several with a NaN": [1.0, NAN, 3.0],
    "several with a NaN and an Inf": [NAN, 2.0, INF],
}


def operator_inputs(case):
    random = np.random.default_rng(len(case))
    arrays = [random.random((129, 129), np.float32) for _ in LAST_ELEMENTS[case]]
    for array, last in zip(arrays, LAST_ELEMENTS[case], strict=True):
        array[-1, -1] = last
    return arrays, random.random(1, np.float32)


@pytest.mark.parametrize("case", LAST_ELEMENTS)
def test_agrees_with_torchs_operator(case):
    arrays, scale = operator_inputs(case)
    ours, theirs = ([torch.tensor(array) for array in arrays] for _ in range(2))
    found, scale = torch.zeros(1), torch.tensor(scale)
    inverse = scale.double().reciprocal().float()  # As torch's GradScaler has it.
    torch._amp_foreach_non_finite_check_and_unscale_(theirs, found, inverse)
    assert ng.unscale_(ours, scale) is bool(found) is ("clean" not in case)
    assert_same_values(torch.stack(ours), torch.stack(theirs))


@pytest.mark.parametrize("case", LAST_ELEMENTS)
def test_agrees_with_paddles_operator(case):
    arrays, scale = operator_inputs(case)
    ours, theirs = ([paddle.to_tensor(array) for array in arrays] for _ in range(2))
    _, found = paddle._C_ops.check_finite_and_unscale_(theirs, paddle.to_tensor(scale))
    assert ng.unscale_(ours, paddle.to_tensor(scale)) is bool(found) is ("clean" not in case)
    if not found:  # Otherwise Paddle leaves its outputs unspecified.
        assert_same_values(paddle.stack(ours).numpy(), paddle.stack(theirs).numpy())


def test_an_overflow_made_by_the_unscale_itself_is_found():
    assert ng.unscale_(np.array([3e38], np.float32), 0.25)
    assert ng.unscale(np.array([60000], np.float16), 0.5)[1]
    assert not ng.unscale(np.array([60000], np.float16), 0.5, dtype="float32")[1]


@pytest.mark.parametrize("dtype", ["float32", np.float32, torch.float32, paddle.float32])
def test_the_master_copy_keeps_what_float16_would_lose(dtype):
    gradient = torch.tensor([2.0**-14], dtype=torch.float16)
    result, _ = ng.unscale(gradient, 2.0**16, dtype=dtype)
    assert (result.dtype, result.item(), gradient.item()) == (torch.float32, 2.0**-30, 2.0**-14)


def test_out_is_matched_by_name_and_may_be_the_input():
    x = {"a": values(3, dtype=np.float16), "b": values(3) + 1}
    expected = {name: unscaled(array, 3.0, np.float32) for name, array in x.items()}
    out = {"b": x["b"], "a": np.empty(3, np.float32)}
    assert ng.unscale(x, 3.0, out=out) == (out, False)
    for name in x:
        assert_same_values(out[name], expected[name])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"out": [np.zeros(3, np.float32)]}, "structure"),
        ({"out": [np.zeros(3, np.float32), np.zeros(4, np.float32)]}, r"shape \(4,\)"),
        ({"out": [np.zeros(3, np.float32), np.zeros(3, np.int32)]}, "int32"),
        (
            {"out": [np.zeros(3, np.float32), np.zeros(3, np.float16)], "dtype": "float32"},
            "float16",
        ),
        ({"out": [np.zeros(3, np.float32)] * 2}, "overlap"),
        ({"dtype": "float64"}, "float32"),
        ({"dtype": "nonsense"}, "nonsense"),
    ],
)
def test_a_bad_out_or_dtype_writes_nothing(options, cause):
    with pytest.raises(ValueError, match=cause):
        ng.unscale([np.ones(3, np.float16), np.ones(3, np.float16)], 2.0, **options)
    assert not any(array.any() for array in options.get("out", []))


def test_out_may_not_overlap_an_input():
    a, b = values((3, 3)), values((3, 3))
    for x, out in [(a, a.T), (a[:2], a[1:]), ([a, b], [b, a])]:
        with pytest.raises(ValueError, match="overlap"):
            ng.unscale(x, 2.0, out=out)
    assert_same_values(a, values((3, 3)))


@pytest.mark.parametrize(
    "scale",
    [
        0,
        -1.0,
        NAN,
        INF,
        1e-320,
        1e-40,
        1e60,
        "2",
        None,
        True,
        2j,
        [2.0],
        np.ones(2),
        torch.tensor(NAN),
    ],
)
def test_a_bad_scale_changes_nothing(scale):
    array = np.ones(3, np.float32)
    with pytest.raises((ValueError, TypeError), match="scale"):
        ng.unscale_(array, scale)
    assert array.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda first: np.frombuffer(bytes(8)), "read-only"),
        (lambda first: 2.0, "read-only"),
        (lambda first: np.arange(3), "integers"),
        (lambda first: torch.ones(1).expand(3), "overlaps itself"),
        (lambda first: torch.ones(9).unfold(0, 3, 2), "overlaps itself"),
        (lambda first: first[1:], "overlap"),
        (lambda first: first.view(np.float32), "overlap"),
        (lambda first: torch.ones(3, requires_grad=True), "parameter"),
        (lambda first: torch.ones(3, device="meta"), "meta"),
    ],
)
def test_one_bad_tensor_leaves_all_untouched(make, cause):
    first = np.ones(4)
    with pytest.raises((ValueError, TypeError), match=f"'second'.*{cause}"):
        ng.unscale_({"first": first, "second": make(first)}, 2.0)
    assert first.tolist() == [1, 1, 1, 1]


def test_the_same_memory_is_unscaled_once():
    array = np.full((3, 4), 8.0)
    ng.unscale_([array, array, array.T, array.ravel()[::-1], torch.from_numpy(array)], 2.0)
    assert (array == 4).all()


def test_disjoint_views_of_one_buffer_are_each_unscaled():
    array = np.full((6, 6), 8.0)
    ng.unscale_([array[:, 0], array[:, 1:4:2], array[::2, 2], array[1::2, 2], array[:, 4:]], 2.0)
    assert (array == 4).all()


AXES = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), min_size=1, max_size=3)


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 12), AXES), min_size=1, max_size=3))
def test_each_element_is_unscaled_once_or_nothing_is(layouts):
    memory, places = np.full(128, 8.0), np.arange(128)
    views, seen = [], []
    for start, axes in layouts:
        shape, strides = [n for n, _ in axes], [8 * step for _, step in axes]
        views.append(as_strided(memory[start:], shape, strides))
        seen.append(tuple(sorted(as_strided(places[start:], shape, strides).ravel())))
    touched = [place for each in set(seen) for place in each]
    expected = np.full(128, 8.0)
    if len(touched) == len(set(touched)):
        ng.unscale_(views, 2.0)
        expected[touched] = 4
    else:
        with pytest.raises(ValueError, match="overlap"):
            ng.unscale_(views, 2.0)
    assert_same_values(memory, expected)
