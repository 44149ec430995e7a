import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse

import nanguard as ng
from support import INF, NAN, assert_same_values, assert_stats, unscaled, values


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "complex64", "float8_e4m3fn"])
def test_dtypes(name):
    x = jnp.asarray(values((5, 7), ((3, 2), NAN))).astype(name)
    assert_stats(ng.stats(x), x)
    assert (ng.all_finite(x), ng.all_finite(x[:3])) == (False, True)
    result, found = ng.unscale(x, 3.0)
    assert (isinstance(result, jax.Array), found) == (True, True)
    assert_same_values(result, unscaled(np.asarray(x), 3.0))


@pytest.mark.parametrize("spec", [("x",), (None, "x"), ()])
def test_sharded_and_replicated_arrays(spec):
    array = values((4, 6), ((3, 0), NAN), ((2, 5), INF))
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P(*spec))
    x = jax.device_put(array, sharding)
    assert len(x.devices()) == 2
    assert_stats(ng.stats(x), array)
    assert not ng.all_finite(x)
    assert ng.unscale(x, 2.0)[0].sharding == sharding


def test_all_finite_and_unscale_are_traceable():
    @jax.jit
    def step(grads, scale):
        return ng.all_finite(grads), *ng.unscale(grads, scale, dtype="float32")

    array = values(50, dtype=np.float16)
    finite, result, found = step({"w": array, "none": None}, 3.0)
    assert (bool(finite), bool(found), result["none"]) == (True, False, None)
    assert_same_values(result["w"], unscaled(array, 3.0, np.float32))
    finite, _, found = step({"w": jnp.array([1, INF])}, 3.0)
    assert (bool(finite), bool(found)) == (False, True)
    assert step({"w": array}, -1.0)[2]


def test_concrete_values_count_beside_tracers():
    assert not jax.jit(lambda x: ng.all_finite([x, np.array([NAN])]))(1.0)
    assert jax.vmap(ng.all_finite)(jnp.array([1, NAN])).tolist() == [True, False]


def test_check_works_under_grad_and_says_what_to_do_under_jit():
    assert jax.grad(lambda x: ng.check(x * x))(3.0) == 6
    with pytest.raises(ng.NonFiniteError):
        jax.grad(lambda x: ng.check(jnp.log(x)))(-1.0)
    with pytest.raises(TypeError, match=r"tracer.*all_finite"):
        jax.jit(ng.check)(1.0)


def test_arrays_are_immutable_and_deleted_ones_are_unreadable():
    x = jnp.ones(3)
    with pytest.raises(ValueError, match=r"read-only.*unscale"):
        ng.unscale_(x, 2.0)
    x.delete()
    with pytest.raises(TypeError, match="deleted"):
        ng.all_finite(x)


def test_keys_and_gradients_of_integers_are_finite():
    gradient = jax.grad(lambda n: 1.0 * n, allow_int=True)(3)
    assert ng.scan({"key": jax.random.key(0), "n": gradient}).ok


def test_registered_pytrees_are_nests():
    @jax.tree_util.register_pytree_node_class
    class Box:
        def __init__(self, content):
            self.content = content

        def tree_flatten(self):
            return [self.content], None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    assert list(ng.scan({"box": Box(jnp.array(NAN))}).bad) == ["box.0"]
    assert ng.unscale(Box(jnp.array(4.0)), 2.0)[0].content == 2


def test_a_gradient_of_an_integer_passes_through_a_traced_unscale():
    gradients = jax.grad(lambda a, b: a * b, (0, 1), allow_int=True)(1.0, 4)
    assert jax.jit(ng.unscale)(gradients, 2.0)[0][0] == 2


def test_a_sparse_array_is_its_values():
    x = sparse.BCOO.fromdense(jnp.array([[4, 0], [0, INF]]))
    assert list(ng.scan(x).bad) == ["data"]
    assert ng.unscale(x, 2.0)[0].todense().tolist() == [[2, 0], [0, INF]]
