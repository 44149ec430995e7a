"""Flax, Equinox and other classes that are registered with JAX."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard as ng
from support import INF, NAN

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind JAX.
optax = pytest.importorskip("optax")


def linear():
    return nnx.Linear(2, 2, rngs=nnx.Rngs(0))


def assert_same(result, expected):
    assert jax.tree.structure(result) == jax.tree.structure(expected)
    assert all(map(np.array_equal, jax.tree.leaves(result), jax.tree.leaves(expected)))


@pytest.mark.parametrize(
    ("hold", "name"),
    [
        (lambda layer: nnx.List([layer]), "0"),
        (lambda layer: nnx.Dict(a=layer), "a"),
        (lambda layer: nnx.Sequential(jax.nn.relu, layer), "layers.1"),
        (lambda layer: nnx.List([nnx.Dict(a=nnx.List([layer]))]), "0.a.0"),
    ],
)
def test_flax_containers(hold, name):
    model = hold(layer := linear())
    assert len(ng.scan(model)) == 2
    expected = jax.tree.map(lambda x: x / 4, model)
    assert_same(ng.unscale(model, 4.0)[0], expected)
    assert_same(jax.jit(ng.unscale)(model, 4.0)[0], expected)
    layer.kernel[...] *= NAN
    assert list(ng.scan(model).bad) == [f"{name}.kernel.value"]
    assert not jax.jit(ng.all_finite)(model)


def test_a_flax_optimizer():
    model = nnx.Sequential(linear())
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    assert ng.all_finite(optimizer)
    optimizer.update(model, jax.tree.map(lambda x: x * NAN, nnx.state(model)))
    assert len(ng.scan(optimizer).bad) == 4


def test_a_flax_layer_may_hold_a_mask_but_no_infinite_parameter():
    layer, mask = linear(), np.array([0, -INF])
    layer.mask, layer.clip = nnx.Variable(mask), INF
    model = nnx.Sequential(layer)
    assert (ng.scan(model).ok, ng.all_finite(model)) == (True, False)
    layer.gate = nnx.Param(mask.copy())
    assert list(ng.scan(model).bad) == ["layers.0.gate.value"]


def train_state(w, tx):
    from flax.training.train_state import TrainState

    return TrainState.create(apply_fn=len, params={"w": w}, tx=tx)


def test_a_train_state():
    tx = optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau())
    assert ng.all_finite(train_state(jnp.ones(2), optax.adam(0.1)))
    assert ng.scan(train_state(jnp.ones(2), tx)).ok
    assert list(ng.scan(train_state(jnp.array([0, -INF]), tx)).bad) == ["params.w"]


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau()),
        optax.lbfgs(),
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
    ],
)
def test_optax_starts_some_of_its_state_at_inf(tx):
    optimizer = nnx.Optimizer(linear(), tx, wrt=nnx.Param)
    for state in optimizer, nnx.state(optimizer), train_state(jnp.ones(2), tx):
        assert (ng.scan(state).ok, ng.all_finite(state)) == (True, False)
        assert not jax.jit(ng.all_finite)(state)
        assert not ng.scan(jax.tree.map(lambda x: x + INF, state)).ok


def test_a_line_search_that_met_an_infinite_loss():
    *_, search = optax.lbfgs().init(jnp.ones(2))
    search = search._replace(info=search.info._replace(num_linesearch_steps=jnp.array(1)))
    assert list(ng.scan(search).bad) == ["value"]


def test_the_state_of_a_flax_layer_is_judged_as_the_layer_is():
    layer, mask = linear(), jnp.array([0, -INF])
    layer.mask, layer.gate, layer.var = nnx.Variable(mask), nnx.Param(mask), nnx.BatchStat(mask)
    optimizer = nnx.Optimizer(layer, optax.adam(0.1), wrt=nnx.Param)
    assert sorted(ng.scan(nnx.state(layer)).bad) == ["gate.value", "var.value"]
    optimizer.opt_state[0].mu["bias"][...] = mask
    assert len(ng.scan(optimizer).bad) == len(ng.scan(nnx.state(optimizer)).bad) == 1


@pytest.mark.parametrize("good_steps", [0, 2])
def test_a_guard_skips_the_step_of_a_train_state(good_steps):
    @ng.Guard(on_nonfinite="skip", replay=False)
    def step(state, gradient):
        return state.apply_gradients(grads={"w": jnp.full(2, gradient)})

    state = train_state(jnp.zeros(2), optax.sgd(1.0))
    for gradient in [1.0] * good_steps + [NAN]:
        state = step(state, gradient)
    assert (state.step, state.params["w"][0]) == (good_steps, -good_steps)


def test_equinox():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))
    assert ng.all_finite([model, eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch")])
    gradients = eqx.filter_grad(lambda m: m(jnp.ones(2)).sum())(model)
    assert_same(ng.unscale(jax.tree.map(lambda x: x * 4, gradients), 4.0)[0], gradients)
    spoiled = eqx.tree_at(lambda m: m.layers[1].bias, model, jnp.array([0, -INF]))
    assert list(ng.scan(spoiled).bad) == ["layers.1.bias"]
    shift = jnp.array(NAN)
    assert list(ng.scan(eqx.nn.Lambda(jax.jit(lambda x: x + shift))).bad) == ["fn.shift"]

    class Attention(eqx.Module):
        mask: jax.Array
        limit: float = INF

    assert list(ng.scan(Attention(jnp.array([0, -INF]))).notes) == ["mask", "limit"]


def test_a_static_field_is_read_and_never_scaled():
    @functools.partial(jax.tree_util.register_dataclass, data_fields=["w"], meta_fields=["rate"])
    @dataclasses.dataclass
    class Layer:
        w: float
        rate: float

    assert ng.unscale(Layer(4.0, 4.0), 2.0)[0] == Layer(2.0, 4.0)
    assert list(ng.scan(Layer(1.0, NAN)).bad) == ["rate"]


@pytest.mark.parametrize("pack", [lambda a, b: (a, b), lambda a, b: ([a, b],)])
def test_a_dataclass_that_flattens_itself_keeps_its_names(pack):
    @dataclasses.dataclass
    class Pair:
        a: float
        b: float

    jax.tree_util.register_pytree_node(Pair, lambda p: (pack(p.a, p.b), None), lambda *_: None)
    assert list(ng.scan(Pair(1.0, 2.0))) == ["a", "b"]
    assert ng.unscale(Pair(2.0, 4.0), 2.0)[0] == Pair(1.0, 2.0)


def test_a_mutable_array_is_read_and_not_passed_over_by_unscale():
    x = {"r": jax.new_ref(jnp.array([1, NAN]))}
    assert list(ng.scan(x).bad) == ["r"]
    with pytest.raises(TypeError, match="'r'"):
        ng.unscale(x, 2.0)
