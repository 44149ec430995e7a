import json

import jax
import numpy as np
import paddle
import pytest
import torch

import nanguard as ng
from support import INF

PATTERN = (np.random.default_rng(0).random(300) < 0.3).tolist()


def paddles_scales(growth, backoff, interval, hysteresis):
    scale, good, bad = (
        paddle.to_tensor([2.0**20]),
        paddle.zeros([1], "int32"),
        paddle.zeros([1], "int32"),
    )
    for found in PATTERN:
        arguments = scale, good, bad, interval, hysteresis, growth, backoff, False
        paddle._C_ops.update_loss_scaling_(
            [paddle.ones([1])], paddle.to_tensor([found]), *arguments
        )
        yield scale.item()


@pytest.mark.parametrize("settings", [(2.0, 0.5, 2, 1), (2.0, 0.5, 4, 2), (1.7, 0.8, 3, 3)])
def test_the_scales_are_paddles_in_python_and_inside_jit(settings):
    expected = list(paddles_scales(*settings))
    scaler = ng.LossScaler(2.0**20, *settings)
    state, rule, scales, traced = scaler.state, jax.jit(scaler.next_state), [], []
    for found in PATTERN:
        scaler.update(found)
        state = rule(state, found)
        scales.append(scaler.get_scale())
        traced.append(float(state.scale))
    assert scales == traced == expected
    assert len(set(scales)) > 5
    assert scaler.total_skips == sum(PATTERN)


def test_the_scale_stays_within_its_bounds_and_finite():
    capped, free = (
        ng.LossScaler(2.0**120, growth_interval=1, max_scale=m) for m in (2.0**121, None)
    )
    for _ in range(20):
        capped.update(False)
        free.update(False)
    assert (capped.get_scale(), free.get_scale()) == (2.0**121, 2.0**127)


@pytest.mark.parametrize(
    "make", [np.float16, lambda x: torch.tensor(x).half(), lambda x: paddle.to_tensor(x, "float16")]
)
def test_a_float16_loss_does_not_overflow_when_scaled(make):
    assert float(ng.LossScaler().scale(make(3.0))) == 3 * 65536


def test_overflow_at_the_least_scale_names_the_tensors_and_points_to_explain():
    scaler = ng.LossScaler(4.0)

    def step():
        scaler.update(scaler.unscale_({"fine": np.ones(1), "broken": np.array([INF])}))

    for _ in range(4):
        step()
    assert (scaler.get_scale(), scaler.consecutive_skips, scaler.last_overflow) == (
        1,
        4,
        ("broken",),
    )
    with pytest.raises(ng.NonFiniteError, match=r"'broken'.*explain") as caught:
        step()
    assert list(caught.value.report.bad) == ["broken"]


def test_under_a_trace_skips_are_no_harm_until_it_gives_up():
    def program(start):
        weight, scaler = (
            torch.tensor([start], dtype=torch.float16, requires_grad=True),
            ng.LossScaler(2.0**18),
        )
        for _ in range(30):
            weight.grad = None
            scaler.scale(weight.sqrt()).backward()
            scaler.update(scaler.unscale_(weight.grad))

    assert ng.explain(program, 1.0) is None
    assert ng.explain(program, 0.0).op == "sqrt"


def test_its_own_scale_cannot_be_compiled_in():
    with pytest.raises(TypeError, match="next_state"):
        jax.jit(ng.LossScaler().unscale)(1.0)


def test_the_state_is_plain_data_and_resumes_the_run():
    first, second = ng.LossScaler(growth_interval=3, hysteresis=2), ng.LossScaler()
    for found in PATTERN[:50]:
        first.update(first.unscale(np.array([INF if found else 1.0]))[1])
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.last_overflow == ("tensor",)
    for found in PATTERN[50:]:
        first.update(found)
        second.update(found)
        assert first.state_dict() == second.state_dict()


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"scale": INF},
        {"hysteresis": 0},
        {"total_skips": "3"},
        {"last_overflow": [1]},
    ],
)
def test_a_bad_state_changes_nothing(change):
    scaler = ng.LossScaler(8.0, growth_interval=7)
    before = scaler.state_dict()
    with pytest.raises(ValueError, match=next(iter(change))):
        scaler.load_state_dict({**ng.LossScaler().state_dict(), **change})
    assert scaler.state_dict() == before


@pytest.mark.parametrize(
    "options",
    [
        {"init_scale": 0.5},
        {"growth_factor": 1},
        {"backoff_factor": 2},
        {"growth_interval": 1.5},
        {"min_scale": 0},
        {"max_scale": 0.5},
        {"group": "all"},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        ng.LossScaler(**options)


def test_every_unscale_of_a_step_adds_to_the_names():
    scaler = ng.LossScaler()
    scaler.update(scaler.unscale({"generator": INF})[1] | scaler.unscale({"critic": INF})[1])
    assert scaler.last_overflow == ("generator", "critic")
