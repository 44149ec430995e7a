import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import nanguard as ng
from support import INF, NAN, import_nnx


def root(x):
    return jnp.sqrt(x - 1)


@jax.custom_vjp
def custom(x):
    return root(x)


custom.defvjp(lambda x: (root(x), x), lambda x, g: (g,))
LINE = root.__code__.co_firstlineno + 1
WRAPPERS = {
    "eager": root,
    "jit": jax.jit(root),
    "donated": lambda x: jax.jit(root, donate_argnums=0)(x + 0),
    "vmap": jax.jit(jax.vmap(root)),
    "scan": lambda x: lax.scan(lambda carry, v: (carry, root(v)), 0.0, x, reverse=True)[1],
    "while": lambda x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, root(s[1])), (0, x))[
        1
    ],
    "batched while": jax.vmap(lambda v: lax.while_loop(lambda s: s >= 0, root, v)),
    "cond": jax.jit(lambda x: lax.cond(x[0] > 0, root, jnp.sin, x)),
    "remat": jax.jit(jax.checkpoint(root)),
    "custom_vjp": custom,
    "argmax": jax.jit(lambda x: root(x).argmax()),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_primitive_and_its_line_are_found_inside(wrapper):
    finding = ng.explain(WRAPPERS[wrapper], jnp.array([10.0, 0.0]))
    assert (finding.op, finding.phase, finding.file, finding.line) == (
        "sqrt",
        "forward",
        __file__,
        LINE,
    )


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
@pytest.mark.parametrize("function", [jnp.sqrt, lax.sqrt, jnp.log, jnp.arccosh])
def test_a_derivative_is_blamed_at_its_forward_line(transform, function, marked):
    def loss(x):
        y = function(x)  # here
        return jnp.where(x > 2, y, 0.0)

    finding = ng.explain(transform(jax.grad(loss)), float(function is jnp.arccosh))
    assert (finding.phase, finding.line) == ("backward", marked())
    assert finding.op in function.__name__.replace("arc", "a")


def test_a_cached_function_of_jaxs_is_placed_at_this_call(marked):
    jnp.log(jnp.ones(7))
    finding = ng.explain(lambda: jnp.log(jnp.zeros(7)))  # here
    assert finding.line == marked()


def test_bad_data_and_masks():
    assert ng.explain(lambda: jnp.asarray(np.float32([1, NAN])) * 2).phase == "input"
    assert ng.explain(jax.jit(lambda x: jnp.where(x > 0, x, -INF)), jnp.zeros(2)) is None
    finding = ng.explain(jax.jit(lambda x: jax.nn.softmax(jnp.where(x > 0, x, -INF))), jnp.zeros(2))
    assert "fully masked row" in finding.cause


def test_results_effects_and_compilation_are_unchanged():
    traces, prints = [], []

    @jax.jit
    def step(key):
        traces.append(1)
        jax.debug.callback(prints.append, 1)
        return jnp.log(jax.random.normal(key, (50,)))

    expected = step(jax.random.key(0))
    with ng.trace():
        np.testing.assert_array_equal(step(jax.random.key(0)), expected)
    jax.effects_barrier()
    assert (len(traces), len(prints)) == (1, 2)


def test_a_flax_model_made_before_the_trace_can_be_changed_in_it():
    nnx = import_nnx()
    model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    assert ng.explain(model, jnp.ones((3, 2))) is None
    assert ng.explain(model, jnp.full((3, 2), 1e30)).phase == "forward"


@pytest.mark.parametrize("convert", [float, jax.device_get])
def test_a_result_is_followed_into_python_and_numpy(convert):
    assert ng.explain(lambda: ng.check(convert(jax.jit(root)(0.0)))).line == LINE


@pytest.mark.filterwarnings("error:nanguard")
def test_a_mesh_can_be_set_during_a_trace():
    def program(x):
        with jax.set_mesh(jax.make_mesh((1,), ("x",))):
            assert jax.sharding.get_mesh().axis_names == ("x",)
            return jax.jit(root)(x)

    assert (ng.explain(program, 2.0), ng.explain(program, 0.0).line) == (None, LINE)


@pytest.mark.filterwarnings("error:nanguard")
def test_the_programs_transfer_guard_does_not_stop_the_search():
    x, function = jnp.array([INF, 0.0]), jax.jit(lambda x: root(x) * x)
    with jax.transfer_guard("disallow"):
        assert ng.explain(function, x).line == LINE


def test_a_bad_value_is_followed_through_a_reference():
    def program():
        reference = jax.new_ref(jnp.zeros(2))
        reference[...] = root(jnp.array([2.0, 0.0]))
        return jax.freeze(reference)

    assert ng.explain(program).line == LINE
