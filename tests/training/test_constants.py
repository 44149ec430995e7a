"""NaN and Inf that belong to a program's set-up."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import paddle
import pytest
import torch
from torch import nn

import nanguard as ng
from support import INF, NAN


class Thresholded(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.register_buffer("threshold", torch.tensor(NAN))

    def forward(self, x, uses_it=False):
        return super().forward(x) - (self.threshold if uses_it else 0)


def guarded(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = ng.Guard(model, optimizer, **options)

    @guard
    def step(*args, then=lambda: None):
        optimizer.zero_grad()
        model(torch.rand(4, 2), *args).sum().backward()
        then()
        optimizer.step()

    return guard, step


def test_a_nan_that_means_unset_gets_one_note_and_is_no_incident(caplog):
    model = Thresholded()
    model.register_buffer("mask", torch.tensor([0, -INF]))
    (guard, step), before = guarded(model), model.bias.item()
    for _ in range(3):
        step()
    assert (guard.incidents, model.bias.item()) == ([], pytest.approx(before - 3 * 0.1 * 4))
    (note,) = caplog.messages
    assert "'threshold' held NaN or Inf when the guard was made" in note
    assert "mask" not in note


def test_it_is_named_once_it_does_harm_and_the_step_can_be_skipped():
    model = Thresholded()
    guard, step = guarded(model, on_nonfinite="skip")
    step(True)
    (incident,) = guard.incidents
    assert list(incident.report.bad) == ["loss"]
    assert "threshold was bad before this line used it" in incident.finding.cause


def test_once_it_is_set_a_step_may_not_spoil_it_but_the_program_may_unset_it():
    model = Thresholded()
    guard, step = guarded(model, on_nonfinite="skip")
    step(then=lambda: model.threshold.fill_(2))
    step(then=lambda: model.threshold.neg_().sqrt_())
    assert ([each.finding.op for each in guard.incidents], model.threshold) == (["sqrt_"], 2)
    model.threshold.fill_(NAN)
    step()
    assert len(guard.incidents) == 1


def test_nan_that_spreads_in_a_buffer_is_an_incident():
    model = Thresholded()
    model.threshold = torch.tensor([NAN, 1])
    _, step = guarded(model)
    with pytest.raises(ng.NonFiniteError, match="threshold"):
        step(then=lambda: model.threshold.add_(model.threshold.sum()))


@pytest.mark.parametrize(("name", "value"), [("running_mean", NAN), ("running_var", INF)])
def test_batch_norms_statistics_are_not_constants(name, value):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    getattr(model[1], name)[0] = value
    with pytest.raises(ng.NonFiniteError, match=rf"'1\.{name}' is bad already"):
        guarded(model, on_nonfinite="skip")[1]()


def test_nor_are_paddles():
    model = paddle.nn.BatchNorm1D(2)
    model._variance.set_value(np.float32([1, INF]))
    with pytest.raises(ng.NonFiniteError, match="'_variance' is bad already"):
        ng.Guard(model)(model)(paddle.rand([4, 2]))


def test_a_weight_is_not_a_constant():
    model = Thresholded()
    model.spare = nn.Parameter(torch.tensor(NAN))
    with pytest.raises(ng.NonFiniteError, match="'spare' held NaN when the guard was made"):
        guarded(model, on_nonfinite="skip")[1]()


@pytest.mark.parametrize("donated", [(), (0, 1)])
def test_the_inf_in_optaxs_state_gets_one_note(donated, caplog):
    plateau = optax.contrib.reduce_on_plateau(accumulation_size=3)
    optimizer, guard = optax.chain(optax.sgd(0.1), plateau), ng.Guard()

    def update(weights, state, x):
        loss, gradient = jax.value_and_grad(lambda w: jnp.sum((w * x) ** 2))(weights)
        change, state = optimizer.update(gradient, state, value=loss)
        return weights + change, state, loss

    step, weights = guard(jax.jit(update, donate_argnums=donated)), jnp.ones(2)
    state, best = optimizer.init(weights), []
    for _ in range(4):
        weights, state, _ = step(weights, state, 1.0)
        best.append(float(state[1].best_value))
    assert [value == INF for value in best] == [True, True, False, False]
    (note,) = caplog.messages
    assert "best_value" in note
    with pytest.raises(ng.NonFiniteError):
        step(weights, state, 1e30)


@pytest.mark.parametrize("first", [1.0, -1.0])
def test_a_fault_beside_a_constant_is_skipped_and_does_not_blame_it(first):
    guard = ng.Guard(on_nonfinite="skip")

    @guard
    @jax.jit
    def step(state, x):
        return {"w": state["w"] + jnp.sqrt(x), "limit": state["limit"]}

    state = {"w": jnp.zeros(2), "limit": jnp.array(INF)}
    for x in first, -first, 1.0:
        state = step(state, x)
    (incident,) = guard.incidents
    assert (list(incident.report.bad), incident.finding.op) == (["result.w"], "sqrt")
    assert state["w"].tolist() == [2, 2]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_constant_with_no_name_comes_back_by_position(transform):
    step = ng.Guard()(transform(lambda best, x: (best, jnp.exp(x))))
    for _ in range(2):
        assert step(INF, 0.0) == (INF, 1)
    with pytest.raises(ng.NonFiniteError) as caught:
        step(INF, 100.0)
    assert (caught.value.finding.op, list(caught.value.report.bad)) == ("exp", ["result.1"])


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("calls", [[100.0], [1.0, 100.0]])
def test_a_loss_that_overflows_is_not_taken_for_an_infinite_argument(calls, replay):
    step = ng.Guard(replay=replay)(jax.jit(lambda limit, x: jnp.exp(jnp.minimum(x, limit))))
    for x in calls[:-1]:
        step(INF, x)
    with pytest.raises(ng.NonFiniteError):
        step(INF, calls[-1])


def test_a_constant_that_reaches_the_loss_does_harm():
    step = ng.Guard()(jax.jit(lambda state, x: (state, x + state["limit"])))
    with pytest.raises(ng.NonFiniteError) as caught:
        step({"limit": jnp.array(INF)}, 1.0)
    assert list(caught.value.report.bad) == ["result.1"]


def test_a_loss_that_starts_at_inf_and_overflows_at_once_is_no_constant():
    step = ng.Guard()(jax.jit(lambda state, x: {**state, "loss": jnp.exp(x)}))
    with pytest.raises(ng.NonFiniteError, match="from exp"):
        step({"w": jnp.ones(2), "loss": jnp.array(INF)}, 100.0)


def test_a_result_of_the_same_name_is_not_excused_later():
    step = ng.Guard()(jax.jit(lambda state, x: (state, {"loss": 1 / x})))
    state, _ = step({"w": jnp.ones(2), "loss": jnp.array(INF)}, 1.0)
    with pytest.raises(ng.NonFiniteError, match="from div"):
        step(state, 0.0)


@pytest.mark.parametrize("replay", [True, False])
def test_a_constant_may_come_back_twice_and_each_jitted_function_has_its_own(replay):
    guard, state = ng.Guard(replay=replay), {"w": jnp.ones(2), "limit": jnp.array(INF)}
    guard(jax.jit(lambda x: x + 1))(1.0)
    step = guard(jax.jit(lambda state: (state, {"limit": state["limit"], "loss": 1.0})))
    for _ in range(2):
        state, metrics = step(state)
    assert (metrics["limit"], guard.incidents) == (INF, [])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_nested_tensor_is_a_fit_argument():
    rows = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    assert ng.Guard()(lambda x: x.unbind()[1].sum())(rows) == 3


def test_an_inf_buffer_that_has_been_set_may_not_overflow():
    model = Thresholded()
    model.threshold = torch.tensor(INF)
    _, step = guarded(model)
    step(then=lambda: model.threshold.fill_(1))
    with pytest.raises(ng.NonFiniteError, match="threshold"):
        step(then=lambda: model.threshold.div_(0))


@pytest.mark.parametrize(
    "calls",
    [[np.array([INF, 1])], [np.array(NAN)], [np.array(1.0), np.array(INF)]],
    ids=["not 0-d", "NaN", "not at the first call"],
)
def test_other_bad_arguments_are_not_constants(calls):
    step = ng.Guard()(lambda limit: {"limit": limit})
    for value in calls[:-1]:
        step(value)
    with pytest.raises(ng.NonFiniteError):
        step(calls[-1])


def test_a_healthy_model_among_the_results_passes_with_its_attributes():
    model = nn.Linear(2, 2)
    model.attention_mask, model.upper = torch.tensor([[-1.0, -INF]]), torch.tensor([1.0, INF])
    step = ng.Guard()(lambda: model)
    assert (step(), ng.all_finite(model)) == (model, False)
    model.scales = torch.tensor([1.0, INF])
    with pytest.raises(ng.NonFiniteError) as caught:
        step()
    assert list(caught.value.report.bad) == ["result.scales"]
