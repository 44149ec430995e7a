"""The route of a JAX array on a device with no backend, for which the CPU's devices stand in."""

import contextlib
import functools
import re
import socket
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard as ng
from nanguard.devices import registry
from nanguard.devices.formats import FORMATS
from nanguard.devices.protocol import PROTOCOL, Backend
from nanguard.frameworks.jax import arithmetic, operators, placement
from nanguard.frameworks.jax.tracer import JaxTracer
from nanguard.testing import cases
from nanguard.testing.subject import Subject
from support import INF, NAN, assert_same_values, assert_stats, run_two_ranks, unscaled, values

pytestmark = pytest.mark.filterwarnings("error:nanguard")
SPECS = [("x",), (None, "x"), ()]


@pytest.fixture(autouse=True)
def as_tpus(monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("an array on a TPU has no pointer")

    monkeypatch.setattr(placement, "name_of", lambda device: f"tpu:{device.id}")
    for name in "__dlpack__", "unsafe_buffer_pointer":
        monkeypatch.setattr(type(jnp.zeros(())), name, refuse)
    assert ng.all_finite(jnp.ones(1))  # The self-check's reads are not to be counted.


@pytest.fixture
def afresh(monkeypatch):
    monkeypatch.setattr(operators, "for_kind", functools.cache(operators.Operators))
    monkeypatch.setattr(registry, "_operators", {})
    registry.offer_operators(operators.Slot, operators.for_kind, alone=True)


class Traffic:
    waits = bytes = compilations = 0


@contextlib.contextmanager
def counted():
    """A read is a wait, but ``device_get`` starts all its copies before it waits for any."""
    traffic, cls = Traffic(), type(jnp.zeros(()))
    get, value, started, arrived = jax.device_get, cls._value, [], []

    def on_get(arrays):
        started[:] = jax.tree.leaves(arrays)
        return get(arrays)

    def on_read(array):
        traffic.bytes += array.nbytes
        if not any(each is array for each in arrived):
            traffic.waits += 1
            arrived[:], started[:] = started, []
        return value.fget(array)

    def on_event(name, *args, **kwargs):
        traffic.compilations += name.endswith("backend_compile_duration")

    def as_array(x, *args, as_array=np.asarray, **kwargs):
        """On the CPU, NumPy would take the memory without asking the array for its value."""
        return as_array(x._value if isinstance(x, cls) else x, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "device_get", on_get)
        patch.setattr(cls, "_value", property(on_read))
        patch.setattr(np, "asarray", as_array)
        jax.monitoring.register_event_duration_secs_listener(on_event)
        try:
            yield traffic
        finally:
            jax.monitoring.unregister_event_duration_listener(on_event)


def sharding(spec, **options):
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P(*spec), **options)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("case", cases.ALL)
def test_conformance(case, x64):
    with jax.enable_x64(x64):
        cases.ALL[case](Subject(operators.for_kind("tpu"), jax.device_put))


@pytest.mark.parametrize("name", ["float32", "float64", "complex64"])
def test_products_of_any_bits_are_numpys(name):
    random = np.random.default_rng(0)
    array = np.frombuffer(random.bytes(1 << 20), name)
    most = 1000 if name == "float64" else 126
    with jax.enable_x64(True):
        x = jax.device_put(array)
    for scale in 1, 2, 2 / 3, 2.0**24, 2.0 ** (most + 22), *2 ** random.uniform(-most, most, 20):
        assert_same_values(ng.unscale(x, scale)[0], unscaled(array, scale))


def test_subnormal_complex_numbers_are_not_zeros():
    array = np.complex64([0, 3e-45 + 4e-45j, 1e-40j])
    assert_stats(ng.stats(jax.device_put(array)), array)
    with jax.enable_x64(True):
        assert ng.stats(jnp.asarray(np.array([0, 5e-324j, 1e-310]))).num_zero == 1


@pytest.mark.parametrize("name", ["int4", "uint4", "float4_e2m1fn"])
def test_types_narrower_than_a_byte_go_past_a_backend(name):
    class Pointers(Backend):
        protocol, name, device = PROTOCOL, "pointers", "tpu"

        def to_host(self, buffer):
            raise AssertionError("it was given a buffer with no address")

        find_nonfinite = stats = to_host

    array = np.array([0, 1, 6, 3, 0], FORMATS[name].dtype)
    with registry.using(Pointers()):
        assert_stats(ng.stats(jax.device_put(array)), array)
        assert ng.all_finite({"codes": jax.device_put(array)})


def test_32_bit_work_uses_no_64_bit_type():
    fmt = FORMATS["bfloat16"]
    x, factor = jnp.ones(9, fmt.dtype), arithmetic.factor(3.0, fmt, fmt)
    with jax.enable_x64(True), operators._beside(x):
        for lowered in arithmetic.figures.lower(x), arithmetic.unscaled.lower([x], factor, fmt):
            assert not re.search(r"tensor<(\d+x)*(f|i|ui)64>", lowered.as_text())


@pytest.mark.parametrize(
    ("call", "most_bytes"),
    [(ng.all_finite, 1), (ng.scan, 36), (lambda x: ng.unscale(x, 3.0), 1)],
)
def test_a_long_list_is_one_wait_and_compiles_once_for_each_shape(call, most_bytes):
    shapes = [(131, 127), (127,), (3, 17, 5)]
    arrays = {str(n): jax.device_put(values(shapes[n % 3])) for n in range(300)}
    with counted() as first:
        call(arrays)
    assert 0 < first.compilations <= 2 * len(shapes)
    with counted() as traffic:
        call(arrays)
    assert (traffic.waits, traffic.compilations) == (1, 0)
    assert 0 < traffic.bytes <= most_bytes * len(arrays)


def test_small_arrays_of_many_shapes_are_checked_together():
    arrays = [values(n) for n in range(1, 257)]
    arrays[200][-1] = NAN
    on_device = jax.device_put(arrays)
    with counted() as traffic:
        assert not ng.all_finite(on_device)
    assert (traffic.waits, traffic.bytes, traffic.compilations) == (1, 4, 4)


def test_unscale_gives_a_plain_bool_and_reads_a_scale_once():
    x, scale = jnp.ones(100), jnp.asarray(4.0)
    for given, waits in (4.0, 1), (scale, 2):
        with counted() as traffic:
            result, found = ng.unscale(x, given)
        assert (traffic.waits, result.tolist()) == (waits, [0.25] * 100)
        assert found is False


@pytest.mark.parametrize("spec", SPECS)
def test_shards_stay_where_they_are_and_replicas_count_once(spec):
    array = values((40, 60), ((30, 0), NAN), ((2, 31), INF), ((3, 3), 0))
    x = jax.device_put(array, sharding(spec))
    with counted() as traffic:
        assert not ng.all_finite([x, x])
        report = ng.scan({"x": x})
        result, found = ng.unscale(x, 3.0)
        assert found
    assert traffic.waits == 4  # One is for the values beside the first bad one.
    assert traffic.bytes < 128
    assert_stats(report["x"], array)
    assert str(report).replace("tpu:0", "cpu") == str(ng.scan({"x": array}))
    assert result.sharding == x.sharding
    for shard in result.addressable_shards:
        assert_same_values(shard.data, unscaled(array, 3.0)[shard.index])


def test_results_lie_where_their_sources_do():
    second = jax.devices()[1]
    with jax.default_device(second):
        loose = jnp.ones(3)
    alone = jax.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P("x"))
    arrays = [loose, jax.device_put(loose, second), jnp.ones(3), jax.device_put(loose, alone)]
    assert ng.all_finite(arrays)
    assert [each.max for each in ng.scan(arrays).values()] == [1] * 4
    for result, x in zip(ng.unscale(arrays, 2.0)[0], arrays, strict=True):
        assert (result.sharding, result.committed) == (x.sharding, x.committed)


def test_each_process_looks_at_its_own_shards_and_needs_no_other():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run_two_ranks(Path(__file__).with_name("two_processes.py"), port)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.debug_nans(True),
        lambda: jax.debug_infs(True),
        lambda: jax.transfer_guard("disallow"),
        lambda: jax.disable_jit(True),
        lambda: jax.no_tracing(True),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.set_mesh(jax.make_mesh((2,), ("x",))),
    ],
)
def test_the_programs_settings_do_not_reach_our_operations(setting):
    array = values((4, 22), ((3, 0), NAN), ((2, 5), INF))
    x = jax.device_put(array, sharding(["x"]))
    jax.clear_caches()
    with setting():
        finite, report, (result, found) = ng.all_finite(x), ng.scan([x]), ng.unscale(x, 3.0)
        assert (finite, found) == (False, True)
    assert_stats(report["0"], array)
    assert_same_values(result, unscaled(array, 3.0))


def test_concrete_arrays_are_read_inside_transformations():
    bad, scale, mesh = jnp.array([1, NAN]), jnp.asarray(4.0), jax.make_mesh((2,), ("x",))

    def step(x):
        assert ng.all_finite(bad) is False
        return ng.unscale(x, scale)[0]

    sharded = jax.shard_map(step, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    with jax.set_mesh(mesh):
        x = jax.device_put(np.ones(2, np.float32), jax.P("x"))
        assert jax.jit(sharded)(x).tolist() == [0.25] * 2
    for transformed in jax.jit(step), jax.vmap(step, axis_name="row"):
        assert transformed(jnp.ones(2)).tolist() == [0.25] * 2
    assert jax.grad(lambda x: ng.check(x * x))(3.0) == 6


def test_the_tracer_sees_none_of_our_operations(monkeypatch):
    x, seen, run = jnp.array([1, NAN]), [], JaxTracer.run

    def watched(tracer, primitive, args, params):
        seen.append(params.get("name", primitive.name))
        return run(tracer, primitive, args, params)

    monkeypatch.setattr(JaxTracer, "run", watched)
    ng.explain(lambda: (ng.all_finite(x), ng.scan([x]).ok, ng.unscale(x, 2.0), jax.lax.neg(x)))
    assert seen == ["neg"]


def test_the_tracer_blames_the_program(marked):
    def program(x):
        return jnp.sqrt(x - 2) + 1  # here

    finding = ng.explain(jax.jit(program), jnp.arange(4.0))
    assert (finding.op, finding.line, finding.kind) == ("sqrt", marked(), "NaN")


@pytest.mark.parametrize("spec", SPECS)
def test_a_guard_copies_no_state_and_waits_once(spec):
    guard = ng.Guard(on_nonfinite="skip")

    @guard
    @jax.jit
    def step(state, x):
        weights = [each + jnp.sqrt(x) for each in state["weights"]]
        key = jax.random.fold_in(state["key"], 1)
        return {"weights": weights, "count": state["count"] + 1, "key": key}, weights[0].sum()

    weights = jax.device_put([np.zeros((2100, 2100), np.float32)] * 3, sharding(spec))
    state = {"weights": weights, "count": jnp.asarray(0), "key": jax.random.key(0)}
    state, _ = step(state, 1.0)
    with counted() as traffic:
        state, _ = step(state, 4.0)
    assert traffic.waits == 1
    assert traffic.bytes <= 28
    with counted() as traffic:
        state, _ = step(state, -1.0)
    assert traffic.bytes < 4096
    assert [incident.finding.op for incident in guard.incidents] == ["sqrt"]
    assert (np.asarray(state["weights"]) == 3).all()


def check_on_the_host(x, array, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not ng.all_finite(x)
        assert_stats(ng.scan([x])["0"], array)
        result, found = ng.unscale(x, 3.0)
    (message,) = [str(each.message) for each in caught]
    assert re.search(f"tpu arrays .* are copied to the host.*{reason}", message)
    assert (found, result.sharding) == (True, x.sharding)
    assert_same_values(result, unscaled(array, 3.0))


def test_operators_that_miss_a_nan_leave_it_to_the_host(afresh, monkeypatch):
    monkeypatch.setattr(arithmetic, "any_nonfinite_in_small", lambda arrays: jnp.asarray(False))
    array = values((4, 6), ((3, 2), NAN))
    check_on_the_host(jax.device_put(array, sharding(["x"])), array, "missed a NaN")


def test_an_offloaded_array_is_read_on_the_host(afresh):
    array = values((4, 6), ((3, 2), NAN))
    x = jax.device_put(array, sharding(["x"], memory_kind="pinned_host"))
    check_on_the_host(x, array, "does not compute there")


def test_of_replicas_that_differ_the_one_that_jax_shows_is_read():
    x = jax.device_put(np.float32([-1, 1]), spread := sharding(["x"]))
    y = jax.shard_map(
        jax.numpy.log, mesh=spread.mesh, out_specs=jax.P(), in_specs=jax.P("x"), check_vma=False
    )(x)
    assert ng.all_finite(y) == np.isfinite(np.asarray(y)).all() == np.False_
