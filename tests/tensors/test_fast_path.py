"""The shortcuts must give what the usual route gives, or else stand aside."""

import sys

import jax.numpy as jnp
import numpy as np
import paddle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nanguard as ng
from nanguard.tensors import fast_path as shortcuts
from support import INF, NAN, assert_same_values, assert_stats, unscaled, values

WRAPS = {"numpy": np.array, "torch": torch.tensor, "jax": jnp.array, "paddle": paddle.to_tensor}


@pytest.mark.parametrize("kind", WRAPS)
def test_ordinary_tensors_take_the_shortcut(kind):
    good, bad = values((5, 7)), values((5, 7), ((3, 2), -INF))
    nest = {"a": [WRAPS[kind](good), None, "text", 1], "b": (WRAPS[kind](np.arange(3)), 0.5)}
    assert shortcuts.all_finite(nest) is True
    assert shortcuts.all_finite([nest, WRAPS[kind](bad)]) is False
    assert shortcuts.all_finite([nest, NAN]) is False
    for stats, array in zip(
        shortcuts.stats([*map(WRAPS[kind], (good, bad))]), (good, bad), strict=True
    ):
        assert_stats(stats, array)


@settings(max_examples=300)
@given(st.data(), st.sampled_from([np.asarray, torch.from_numpy]))
def test_views_of_one_buffer_are_each_unscaled_once_or_left_alone(data, wrap):
    memory, counts, views = values(40), np.zeros(40, int), []
    before = memory.copy()
    for _ in range(data.draw(st.integers(1, 3))):
        axes = data.draw(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 4)), max_size=3))
        start, (shape, steps) = (
            data.draw(st.integers(0, 15)),
            [*zip(*axes, strict=True)] or ((), ()),
        )
        strided = np.lib.stride_tricks.as_strided
        views.append(wrap(strided(memory[start:], shape, [4 * step for step in steps])))
        np.add.at(counts, strided(np.arange(40)[start:], shape, [8 * step for step in steps]), 1)
    found = shortcuts.unscale_(views, 3.0)
    if found is not None:
        assert (found, counts.max()) == (False, 1)
    expected = before if found is None else np.where(counts, unscaled(before, 3.0, None), before)
    assert_same_values(memory, expected)


def test_a_write_is_made_known_to_autograd():
    tensors = [torch.ones(3, 2).T, torch.full((2,), 3e38)]
    assert shortcuts.unscale_(tensors, 0.25) is True
    assert [(x._version, x.max().item()) for x in tensors] == [(1, 4), (1, INF)]


def shrunk():
    tensor = torch.ones(8)[2:]
    tensor.untyped_storage().resize_(28)
    return tensor


def read_only():
    array = np.ones(2)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "make",
    [
        shrunk,
        lambda: torch.ones(2, device="meta"),
        lambda: torch.ones(2).to_sparse(),
        lambda: torch._efficientzerotensor(4)[1:],
        lambda: torch.empty(2, dtype=torch.uint4),
        lambda: np.ma.array([NAN]),
        object,
    ],
)
def test_what_is_not_plain_is_declined(make):
    x = [torch.ones(2), make()]
    assert (shortcuts.all_finite(x), shortcuts.stats(x), shortcuts.unscale_(x, 2)) == (None,) * 3
    assert x[0].tolist() == [1, 1]


@pytest.mark.parametrize(
    "make",
    [
        read_only,
        lambda: np.broadcast_arrays(np.ones(2), np.ones((1, 2)))[0],
        lambda: torch.nn.Parameter(torch.ones(2), requires_grad=False),
        lambda: torch.nn.Parameter(torch.ones(2), requires_grad=False)[:1],
        lambda: torch.ones(2, requires_grad=True),
        lambda: torch.arange(2),
        lambda: jnp.ones(2),
        lambda: 1.0,
    ],
)
def test_what_must_not_be_written_is_declined(make):
    x = [np.ones(2), make()]
    assert shortcuts.unscale_(x, 2.0) is None
    assert x[0].tolist() == [1, 1]


def test_a_negated_view_and_a_nest_that_holds_itself():
    negated = torch.tensor([1 + 2j]).conj().imag
    assert (ng.stats(negated).max, ng.unscale_(negated, 2.0), negated.item()) == (-2, False, -1)
    nest = [np.array([NAN])]
    nest.append(nest)
    assert not ng.all_finite(nest)


def test_no_reference_is_kept():
    tensors = [torch.ones(3), np.ones(3)]
    before = list(map(sys.getrefcount, tensors))
    for x in tensors, [*tensors, object()]:
        shortcuts.all_finite(x), shortcuts.stats(x), shortcuts.unscale_(x, 1.0)
    del x
    assert list(map(sys.getrefcount, tensors)) == before
