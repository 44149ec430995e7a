"""Warnings and rollbacks for a step that returns its state."""

import weakref

import numpy as np
import pytest

import nanguard as ng

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
jnp = jax.numpy
pytestmark = pytest.mark.filterwarnings("error:nanguard", "ignore:(overflow|invalid value) enc")


def batch(number, scale=1.0):
    x = np.random.default_rng(number).normal(size=(32, 4)).astype(np.float32)
    return x * np.float32(scale), x @ np.float32([[1], [-2], [0.5], [1]])


def first_weights():
    random = np.random.default_rng(0)
    shapes = {"inner": (4, 8), "outer": (8, 1)}
    return {name: random.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}


def of_jax(**options):
    optimizer = optax.sgd(1.0, momentum=0.5)

    def step(state, x, y, rate):
        def loss_of(weights):
            return ((x @ weights["inner"] @ weights["outer"] - y) ** 2).mean()

        loss, gradients = jax.value_and_grad(loss_of)(state["weights"])
        updates, moments = optimizer.update(gradients, state["extra"])
        weights = jax.tree.map(lambda w, u: w + rate * u, state["weights"], updates)
        key, count = jax.random.fold_in(state["key"], 1), state["count"] + 1
        return {"weights": weights, "extra": moments, "key": key, "count": count}, loss

    weights = jax.tree.map(jnp.array, first_weights())
    state = {"weights": weights, "extra": optimizer.init(weights), "key": jax.random.key(0)}
    return jax.jit(step, **options), state | {"count": jnp.asarray(0)}


def of_numpy(in_place=False):
    def step(state, x, y, rate):
        old = state["weights"]
        error = x @ old["inner"] @ old["outer"] - y
        inner, outer = x.T @ error @ old["outer"].T, (x @ old["inner"]).T @ error
        weights = {
            name: np.subtract(old[name], rate / 16 * each, out=old[name] if in_place else None)
            for name, each in (("inner", inner), ("outer", outer))
        }
        return {"weights": weights, "count": state["count"] + 1}, (error**2).mean()

    return step, {"weights": first_weights(), "count": 0}


KINDS = {
    "jax": of_jax,
    "donated": lambda: of_jax(donate_argnums=0),
    "numpy": of_numpy,
    "in place": lambda: of_numpy(in_place=True),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def train(step, state, steps, rate=lambda n: 0.02, scale=lambda n: 1.0):
    for number in range(steps):
        state, loss = step(state, *batch(number, scale(number)), rate(number))
    return state, float(loss)


def as_bytes(state):
    return [np.asarray(each).tobytes() for each in jax.tree.leaves(state["weights"])]


@every_kind
def test_a_run_that_diverges_is_warned_of_and_named(kind):
    guard, (step, state) = ng.Guard(), KINDS[kind]()
    with pytest.raises(ng.NonFiniteError) as caught:
        train(guard(step), state, 40, rate=lambda n: 0.6)
    (warning,) = guard.warnings
    assert warning.finding.code == caught.value.finding.code == "diverged"
    assert warning.step < guard.incidents[0].step
    assert warning.finding.module.startswith("state.weights.")


@every_kind
def test_a_rollback_returns_the_older_state(kind):
    guard, (step, state) = ng.Guard(rollbacks=1), KINDS[kind]()
    step, seen = guard(step), []
    while not guard.warnings:
        seen.append(as_bytes(state))
        state, _ = step(state, *batch(len(seen)), 0.02 if len(seen) < 60 else 0.6)
    assert "step 50, and cannot reach the learning rate" in guard.warnings[0].outcome
    assert (as_bytes(state), int(state["count"])) == (seen[50], 50)
    if "key" in state:
        key = jax.random.key(0)
        for _ in seen:
            key = jax.random.fold_in(key, 1)
        assert state["key"] == key
    assert train(step, state, 60)[1] < 1e-3
    assert len(guard.warnings) == 1


@every_kind
def test_an_overflow_at_once_goes_back_to_the_start(kind):
    guard, (step, state) = ng.Guard(rollbacks=1), KINDS[kind]()
    if kind == "donated":  # Its first weights are gone before they can be measured.
        state, _ = train(step := guard(step), state, 1)
    state, loss = train(guard(step), state, 2, rate=lambda n: 1e15)
    assert not np.isfinite(loss)
    assert guard.incidents[0].finding.code == "diverged"
    assert as_bytes(state) == as_bytes({"weights": first_weights()})


@every_kind
def test_an_outlier_is_left_out(kind):
    guard, (step, state) = ng.Guard(rollbacks=1), KINDS[kind]()
    state, _ = train(guard(step), state, 31, scale=lambda n: 1000 if n == 30 else 1)
    (warning,) = guard.warnings
    assert (warning.finding.code, warning.finding.since) == ("outlier-batch", 30)
    assert "'x'" in warning.finding.cause
    expected, _ = train(*KINDS[kind](), 25 if kind == "donated" else 30)
    assert as_bytes(state) == as_bytes(expected)


@every_kind
def test_a_rough_run_is_left_as_it_was(kind):
    guard, (step, state) = ng.Guard(rollbacks=2), KINDS[kind]()
    rough = {"scale": lambda n: 2.0 if n % 17 == 16 or n > 60 else 1.0, "rate": lambda n: 0.01}
    state, _ = train(guard(step), state, 90, **rough)
    assert as_bytes(state) == as_bytes(train(*KINDS[kind](), 90, **rough)[0])
    assert not guard.warnings


def test_a_fault_of_one_op_is_still_blamed_on_it():
    inner, state = of_jax()

    @ng.Guard(rollbacks=1)
    def step(state, x, y, rate):
        return inner(state, x, y / jnp.abs(x).max(), rate)

    with pytest.raises(ng.NonFiniteError) as caught:
        train(step, state, 31, scale=lambda n: n < 30)
    assert (caught.value.finding.op, caught.value.finding.code) == ("div", "division-by-zero")


def test_the_functions_of_a_guard_share_its_rollbacks_and_not_their_histories():
    guard, (step, state) = ng.Guard(rollbacks=1), of_numpy()
    other, steady = guard(lambda *args: step(*args)), of_numpy()[1]
    while not guard.warnings:
        state, _ = guard(step)(state, *batch(0), 0.6)
        steady, _ = other(steady, *batch(0), 0.02)
    assert (state["count"], steady["count"]) == (0, guard.warnings[0].step // 2 + 1)
    with pytest.raises(ng.NonFiniteError, match="No rollback is left"):
        train(other, steady, 40, rate=lambda n: 0.6)


def test_a_run_that_starts_afresh_never_goes_back_into_the_last():
    guard, (step, state) = ng.Guard(rollbacks=1), of_numpy()
    train(guard(step), state, 40)
    state = state | {"weights": first_weights(), "count": 1000}
    while not guard.warnings:
        state, _ = guard(step)(state, *batch(0), 0.6)
    assert state["count"] == 1000


def test_a_snapshot_keeps_dtypes_and_shardings():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P("x"))
    guard = ng.Guard(rollbacks=1)
    step = guard(jax.jit(lambda w: (w * 8, w.astype("float32").sum() ** 2), donate_argnums=0))
    weights = jax.device_put(jnp.ones(4, "bfloat16"), sharding)
    while not guard.warnings:
        weights, _ = step(weights)
    assert (weights.dtype, weights.sharding, weights.tolist()) == ("bfloat16", sharding, [1] * 4)


def test_a_device_with_no_backend_gives_the_same_sizes(monkeypatch):
    from nanguard.frameworks.jax import operators, placement

    monkeypatch.setattr(placement, "name_of", lambda device: f"tpu:{device.id}")
    values = [-3.0, [1, -5.0], [[2.0], [np.nan]], [], np.arange(-20000.0, 9), [7j, -1.0]]
    assert operators.sizes([jnp.asarray(x) for x in values]) == [-3, 5, np.inf, 0, 20000, 7]
    test_an_outlier_is_left_out("jax")


def test_moments_are_not_taken_for_weights():
    guard, state = ng.Guard(), (np.zeros(3), np.ones(3))

    @guard
    def step(state, loss):
        return (state[0] * 10 + 1, state[1] * 1.0), loss + 0.0

    for number in range(40):  # The data have changed, and the weights have not.
        state, _ = step(state, 1.0 if number < 25 else 4.0)
    assert not guard.warnings


def test_inference_has_no_history_and_no_state_is_kept_alive():
    guard, (step, state) = ng.Guard(), of_numpy()
    infer = guard(lambda x: (x * 2, (x**2).mean()))
    for number in range(40):
        infer(batch(number, 1e6 if number > 30 else 1)[0])
    assert not guard.warnings
    state, _ = train(guard(step), state, 3)
    weight = weakref.ref(state.pop("weights")["inner"])
    assert weight() is None
