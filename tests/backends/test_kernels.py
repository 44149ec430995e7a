"""Every vector path that this machine runs, and the oracle itself, against NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nanguard as ng
from nanguard import testing
from nanguard.devices import registry
from nanguard.devices.formats import FORMATS
from nanguard.devices.protocol import Buffer
from nanguard_backends.cpu import CpuBackend, _native
from nanguard_backends.reference import ReferenceBackend
from support import INF, NAN, as_float64, assert_same_values, assert_stats, unscaled, values
from support.arrays import EVERY, strided_arrays

NARROW = [name for name, f in FORMATS.items() if f.kind == "float" and f.size <= 2]
MARKED = [name for name in NARROW if not FORMATS[name].always_finite]
COMMON = ["float16", "bfloat16", "float32", "float64"]


@pytest.fixture(scope="module", params=[*_native.instruction_sets(), "reference"], autouse=True)
def backend(request):
    chosen = ReferenceBackend() if request.param == "reference" else CpuBackend(request.param, 3)
    with registry.using(chosen):
        yield chosen


@pytest.mark.parametrize("case", testing.CASES)
def test_conformance(backend, case):
    testing.check_backend(backend, case)


def patterns(name):
    fmt = FORMATS[name]
    bits = int(name[5]) if fmt.always_finite else 8 * fmt.size
    return np.arange(1 << bits).astype(f"u{fmt.size}").view(fmt.dtype)


@pytest.mark.parametrize("name", NARROW)
def test_every_bit_pattern_is_classified_and_valued_rightly(backend, name):
    every = patterns(name)
    wide = as_float64(every)
    assert ng.all_finite(every[np.isfinite(wide)])
    assert not any(ng.all_finite(every[at : at + 1]) for at in np.flatnonzero(~np.isfinite(wide)))
    assert_stats(ng.stats(every), every)
    if backend.name == "reference" and every.size > 256:
        every, wide = every[::61], wide[::61]
    tallies = backend.stats([Buffer.from_array(row) for row in every.reshape(-1, 1)])
    seen = [t.max if t.finite else NAN if t.nan else INF if t.pos_inf else -INF for t in tallies]
    np.testing.assert_array_equal(seen, wide)


@pytest.mark.parametrize("name", MARKED)
@pytest.mark.parametrize("scale", [1.0, 65536.0, 3.7, 0.3, 1e-3, 1e30])
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_every_bit_pattern_is_unscaled_with_one_rounding(name, scale, dtype):
    every = patterns(name)
    expected = unscaled(every, scale, dtype)
    assert_same_values(ng.unscale(every, scale, dtype=dtype)[0], expected)
    stays_finite = np.isfinite(as_float64(expected))
    assert not ng.unscale(every[stays_finite], scale, dtype=dtype)[1]
    bad = every[~stays_finite]
    # The least of those that overflow are the ones that a wrong threshold would miss.
    for value in [*bad[np.argsort(np.abs(as_float64(bad)))[:8]], *bad[-4:]]:
        assert ng.unscale(np.array([value]), scale, dtype=dtype)[1]


def check_bad_value_at(array, position, value):
    before = array[position]
    array[position] = value
    assert not ng.all_finite(array), position
    stats = ng.stats(array)
    assert (stats.first_bad, stats.num_nan + stats.num_inf) == ((position,), 1)
    assert ng.unscale_(array, 1.0), position
    array[position] = before


@pytest.mark.parametrize("name", EVERY)
def test_a_bad_value_is_found_at_every_position_around_vector_edges(name):
    array = np.ones(600 // FORMATS[name].size + 3, FORMATS[name].dtype)
    for position in range(len(array)):
        check_bad_value_at(array, position, NAN)
        check_bad_value_at(array[: position + 1], position, INF)


@pytest.mark.parametrize("name", COMMON)
def test_values_just_outside_a_view_are_neither_read_nor_written(name):
    for length in range(0, 300, 7):
        array = np.full(length + 2, NAN, FORMATS[name].dtype)
        array[1:-1] = 4
        assert ng.all_finite(array[1:-1])
        array[[0, -1]] = 4
        assert not ng.unscale_(array[1:-1], 2.0)
        assert array.tolist() == [4, *[2] * length, 4]


@pytest.mark.parametrize("name", COMMON)
def test_a_bad_value_is_found_around_block_stream_and_task_edges(backend, name):
    size, task, stream = FORMATS[name].size, 128 << 10, 31 << 10
    array = np.ones((9 * task + 300) // size, FORMATS[name].dtype)
    edges = {8192, 3 * 8192, *range(stream, 5 * stream, stream), task + stream}
    edges |= {*range(task, 10 * task, task), 9 * task + 256}
    for edge in sorted(edges)[:: 4 if backend.name == "reference" else 1]:
        for position in range(edge // size - 2, edge // size + 2):
            check_bad_value_at(array, position, -INF)
    assert ng.all_finite(array)


@pytest.mark.parametrize("name", COMMON)
def test_each_element_of_a_long_tensor_is_visited_exactly_once(name):
    array = values(5_000_011, dtype=FORMATS[name].dtype)
    expected = unscaled(array, 3.0)
    assert not ng.unscale_(array, 3.0)
    assert np.array_equal(array.view(np.uint8), expected.view(np.uint8))
    array[1234::100_003], array[77::50_021] = NAN, 0
    assert_stats(ng.stats(array), array)


@settings(max_examples=300)
@given(strided_arrays(), st.booleans())
def test_find_and_stats_take_any_layout(array, broadcast):
    if broadcast:
        array = np.broadcast_to(array[..., np.newaxis], (2, *array.shape, 3))
    assert ng.all_finite(array) == np.isfinite(as_float64(array)).all()
    assert_stats(ng.stats(array), array)


@settings(max_examples=200)
@given(strided_arrays(), st.sampled_from([0.001, 0.5, 3.0]))
def test_unscale_takes_any_layout(array, scale):
    master = unscaled(array, scale, np.float32)
    assert_same_values(ng.unscale(array, scale, dtype="float32")[0], master)
    out = np.empty(array.shape[::-1], master.dtype).T
    ng.unscale(array, scale, out=out)
    assert_same_values(out, master)
    expected = unscaled(array, scale)
    assert ng.unscale_(array, scale) == (not np.isfinite(expected).all())
    assert_same_values(array, expected)


@pytest.mark.parametrize("name", [*COMMON, "complex64", "complex128"])
def test_the_mean_of_the_largest_values_does_not_overflow(name):
    largest = ml_dtypes.finfo(FORMATS[name].real.dtype).max
    array = np.full(100_000, largest, FORMATS[name].dtype)
    assert ng.all_finite(array)
    assert ng.stats(array).mean == pytest.approx(float(largest), rel=1e-5)


def test_a_complex_value_counts_once_and_as_nan_if_either_part_is():
    array = np.array([complex(INF, NAN), complex(1, -INF), complex(NAN, NAN), 3 + 4j, 0j])
    stats = ng.stats(array)
    assert (stats.num_nan, stats.num_inf, stats.num_zero, stats.max) == (2, 1, 1, 5)
    assert ng.stats(np.array([complex(1.7e308, 1.7e308)])).num_inf == 0


def test_long_double_is_finite_up_to_its_own_limit():
    array = np.array([np.finfo(np.longdouble).max, 1, 2], np.longdouble)
    assert ng.all_finite(array)
    assert ng.stats(array).num_inf == 0
    array[2] = NAN
    assert ng.stats(array).first_bad == (2,)
    assert ng.unscale_(array, 4.0)
    assert array[1] == 0.25


@pytest.mark.parametrize("name", [*COMMON, "float8_e4m3fn", "complex64"])
@pytest.mark.parametrize("step", [2, 3, 4, 9])
def test_the_gaps_of_a_strided_array_neither_count_nor_hide_anything(name, step):
    whole = np.ones((3, 70_000), FORMATS[name].dtype)
    view = whole[:, 1:60_000:step]
    for gap in 1, NAN:
        whole[:], view[:] = gap, 1
        assert ng.all_finite(view)
        for place in (0, 0), (1, 777), (2, -1):
            view[place] = NAN
            assert not ng.all_finite(view)
            view[place] = 1
