import jax
import jax.numpy as jnp
import numpy as np
import optax
import paddle
import pytest
import torch

import nanguard as ng
from support import INF, NAN, enabled_paddle_scaler, import_nnx
from support.training import assert_same, batch, line_of, start, state


def paddle_run(action):
    paddle.seed(0)
    layers = paddle.nn.Linear(4, 8), paddle.nn.BatchNorm1D(8), paddle.nn.Dropout(0.25)
    model = paddle.nn.Sequential(*layers, paddle.nn.Linear(8, 1))
    optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
    guard = ng.Guard(model, optimizer, on_nonfinite=action) if action else lambda step: step

    @guard
    def step(x, shift=100.0, slope=1.0):
        y = model(x)
        logs = paddle.log(y + shift)  # log
        roots = paddle.sqrt(y * y * slope)  # sqrt
        (logs + roots).mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    def values():
        tensors = [*model.state_dict().values(), *optimizer.state_dict().values()]
        return [tensor.numpy().tobytes() for tensor in tensors]

    return guard, step, values


X = np.random.default_rng(0).standard_normal((6, 4)).astype(np.float32)


@pytest.mark.parametrize(("op", "poison"), [("log", {"shift": -100.0}), ("sqrt", {"slope": 0.0})])
def test_a_bad_paddle_step_is_explained_and_changes_nothing(op, poison):
    guard, step, values = paddle_run("skip")
    step(paddle.to_tensor(X))
    before = values()
    step(paddle.to_tensor(X), **poison)
    assert values() == before
    finding = guard.incidents[0].finding
    assert (finding.op, finding.line, finding.step) == (op, line_of(step, op), 1)
    step(paddle.to_tensor(X))
    assert values() != before
    assert len(guard.incidents) == 1


@pytest.mark.parametrize("shift", [100.0, -100.0])
def test_under_warn_a_paddle_run_is_the_unguarded_one(shift):
    def run(action):
        _, step, values = paddle_run(action)
        for number in range(4):
            step(paddle.to_tensor(X), shift if number == 1 else 100.0)
        return values()

    assert run("warn") == run(None)


def test_paddle_optimizers_that_take_turns_are_put_back_and_their_own_damage_is_raised():
    models = [paddle.nn.Linear(4, 1) for _ in range(2)]
    optimizers = [paddle.optimizer.Adam(parameters=each.parameters()) for each in models]
    before = [p.numpy() for each in models for p in each.parameters()]

    @ng.Guard(models, optimizers, on_nonfinite="skip")
    def step(*factors):
        for model, optimizer, factor in zip(models, optimizers, factors, strict=True):
            loss = (model(paddle.to_tensor(X)) * factor).sum()
            loss.backward()
            optimizer.minimize(loss)
            optimizer.clear_grad()

    step(1.0, NAN)
    after = [p.numpy() for each in models for p in each.parameters()]
    assert all(map(np.array_equal, before, after))
    assert optimizers[0].state_dict() == {}
    with pytest.raises(ng.NonFiniteError, match="square overflows float32"):
        step(1.0, 1e25)


def test_inference_is_judged_by_its_results():
    model = start()[0]
    before = state(model)
    with pytest.raises(ng.NonFiniteError) as caught, torch.no_grad():
        ng.Guard(model)(lambda x: {"score": model(x, shift=-100.0), "label": "a"})(batch())
    assert (caught.value.finding.op, list(caught.value.report.bad)) == ("log", ["result.score"])
    assert_same(state(model), before)


@pytest.mark.parametrize("library", [np, jnp])
@pytest.mark.filterwarnings("ignore:.*encountered in")
def test_a_pure_step_that_is_skipped_returns_its_old_state(library):
    def step(weights, x, rate):
        loss = library.log(x @ weights["w"]).mean()  # the log
        return {"w": weights["w"] - rate * loss}, loss

    guard = ng.Guard(on_nonfinite="skip")
    guarded = guard(jax.jit(step) if library is jnp else step)
    weights, _ = guarded({"w": library.ones(3)}, library.ones((2, 3)), 0.1)
    same, loss = guarded(weights, -library.ones((2, 3)), 0.1)
    np.testing.assert_allclose(same["w"], np.full(3, 1 - 0.1 * np.log(3)), 1e-6)
    assert np.isnan(loss)
    (incident,) = guard.incidents
    assert (incident.finding.op, incident.finding.line) == ("log", line_of(step, "the log"))


def test_a_step_that_donated_its_state_cannot_be_skipped():
    guard = ng.Guard(on_nonfinite="skip")
    with pytest.raises(ng.NonFiniteError, match="donated") as caught:
        guard(jax.jit(jnp.log, donate_argnums=0))(-jnp.ones(3))
    assert list(caught.value.report.bad) == ["result"]


def test_a_returned_mask_is_no_incident():
    guard = ng.Guard()
    guard(lambda: np.array([0.0, -INF]))()
    assert guard.incidents == []


@pytest.mark.parametrize("result", [None, object()])
def test_results_that_cannot_be_checked_are_not_passed_in_silence(result):
    with pytest.warns(RuntimeWarning, match="check"):
        ng.Guard()(lambda: result)()


def test_the_state_is_what_came_back_from_the_last_call_however_it_is_nested():
    @ng.Guard(on_nonfinite="skip")
    def step(x, y, weights, bias, key):
        loss = jnp.log(x * y * weights + bias).sum()
        return ((weights - loss, bias - loss), loss), jax.random.split(key)[0]

    ones = jnp.ones(2)
    (state, _), key = step(ones, ones, 2 * ones, jnp.zeros(()), jax.random.key(0))
    (same, loss), next_key = step(-9 * ones, ones, *state, key)
    assert (same[0] is state[0], same[1] is state[1], bool(jnp.isnan(loss))) == (True,) * 3
    assert next_key != key


def test_at_a_first_call_a_state_that_could_be_either_argument_is_not_guessed():
    step = ng.Guard(on_nonfinite="skip")(lambda x, weights: weights - jnp.log(x))
    with pytest.raises(ng.NonFiniteError, match="not clear"):
        step(-jnp.ones(2), jnp.ones(2))


@pytest.mark.filterwarnings("ignore:.*encountered in")
def test_state_that_is_updated_in_place_is_put_back_or_else_raised():
    weights = np.ones(2)
    ng.Guard(on_nonfinite="skip")(lambda w: np.subtract(w, np.log(-w), out=w).sum())(weights)
    assert weights.tolist() == [1, 1]
    nnx = import_nnx()

    def step(layer):
        layer.kernel[...] *= jnp.nan
        return layer.kernel[...].sum()

    with pytest.raises(ng.NonFiniteError, match=r"'layer\.kernel.* is bad already"):
        ng.Guard(on_nonfinite="skip")(step)(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))


def test_an_inf_that_was_put_in_the_results_on_purpose_is_no_incident():
    guard, calls = ng.Guard(), []
    plateau = optax.contrib.reduce_on_plateau().init(jnp.ones(2))
    assert not ng.all_finite(guard(lambda state: state)(plateau))

    @guard
    def ruled_out(x):
        calls.append(None)
        return x.masked_fill(x > 1, -INF)

    ruled_out(torch.arange(3.0)), ruled_out(torch.arange(3.0))
    assert len(calls) == 3
    assert ng.audit(lambda x: x.masked_fill(x > 1, -INF), [torch.arange(3.0)]).ok
    for step, x in (torch.log, torch.arange(3.0)), (torch.clone, torch.tensor([1.0, -INF])):
        with pytest.raises(ng.NonFiniteError):
            ng.Guard()(step)(x)


def test_state_that_is_too_large_to_have_been_copied_is_not_called_kept():
    step = ng.Guard(on_nonfinite="skip")(lambda w: np.multiply(w, NAN, out=w))
    with pytest.raises(ng.NonFiniteError, match="too large"):
        step(np.ones(3 << 20))


def test_a_first_skip_puts_back_a_dict_whose_keys_jax_has_sorted():
    step = jax.jit(lambda state, x: {key: value + jnp.log(x) for key, value in state.items()})
    state = {"w": jnp.array([1.0, 2]), "b": jnp.array([3.0, 4]), "a": jnp.array(5.0)}
    kept = ng.Guard(on_nonfinite="skip")(step)(state, -1.0)
    assert {key: value.tolist() for key, value in kept.items()} == {
        "w": [1, 2],
        "b": [3, 4],
        "a": 5,
    }


def test_paddles_scaler_backs_off_for_an_overflow_and_not_for_a_bad_loss(monkeypatch):
    scaler = enabled_paddle_scaler(monkeypatch, init_loss_scaling=2.0**127)
    model = paddle.nn.Linear(1, 1, paddle.nn.initializer.Constant(1), bias_attr=False)
    optimizer = paddle.optimizer.SGD(0.25, model.parameters())
    guard = ng.Guard(model, optimizer, on_nonfinite="skip")

    @guard
    def step(x):
        optimizer.clear_grad()
        scaler.scale(model(paddle.full([1, 1], x).sqrt()).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        return model.weight.item(), scaler.state_dict()["scale"].item()

    assert [step(x) for x in (4.0, -1.0, 4.0)] == [(1, 2**126), (1, 2**126), (0.5, 2**126)]
    assert [(each.step, each.finding.op) for each in guard.incidents] == [(1, "sqrt")]
