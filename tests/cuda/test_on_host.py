"""The real launch planning and the real kernels, with the CPU standing in for a GPU."""

import dataclasses
import gc
import warnings
import weakref

import numpy as np
import pytest
from hypothesis import given, settings

import nanguard as ng
from nanguard import testing
from nanguard.devices.formats import FORMATS
from nanguard_backends.cuda import driver
from support import INF, NAN, assert_same_values, unscaled, values
from support.arrays import strided_arrays
from support.host_gpu import Array

pytestmark = pytest.mark.filterwarnings("error")

ON_DEVICE = [name for name, fmt in FORMATS.items() if fmt.real.size <= 8 and not fmt.dtype.names]


def counting(gpu, call):
    """The launches and waits of a call, once the kernels have checked themselves."""
    call()
    gpu.launches, gpu.waits = [], 0
    result = call()
    return result, gpu.launches, gpu.waits


@pytest.mark.parametrize("case", testing.CASES)
def test_conformance(gpu, case):
    testing.check_backend(gpu.backend, case)
    assert gpu.launches or case == "copies_keep_their_values"


def assert_as_on_the_cpu(on_gpu, array):
    ours, theirs = ng.stats(on_gpu), ng.stats(array)
    assert dataclasses.replace(ours, device="cpu", mean=theirs.mean) == theirs
    size = max(abs(theirs.min or 0), abs(theirs.max or 0))
    assert ours.mean == pytest.approx(theirs.mean, abs=1e-6 * size)
    assert ng.all_finite(on_gpu) == ng.all_finite(array)


@pytest.mark.parametrize("name", ON_DEVICE)
def test_random_bits_give_the_cpus_figures_and_the_cpus_bits(gpu, name):
    fmt = FORMATS[name]
    top = 256 if fmt.size > 1 or not fmt.always_finite else 2
    array = np.random.default_rng(1).integers(0, top, 160_000, np.uint8).view(fmt.dtype)[1:]
    assert_as_on_the_cpu(gpu.array(array), array)
    for dtype in [] if fmt.always_finite else [None, "float32"]:
        result, found = ng.unscale(gpu.array(array), 0.37, dtype=dtype)
        expected, expected_found = ng.unscale(array, 0.37, dtype=dtype)
        assert (result.get().tobytes(), found) == (expected.tobytes(), expected_found)


@settings(max_examples=150)
@given(array=strided_arrays())
def test_any_layout(gpu, array):
    gpu.allocations = {0: 0}
    on_gpu = Array(gpu, array, 0, 0)
    assert_as_on_the_cpu(on_gpu, array)
    wide = np.broadcast_to(array[..., np.newaxis], (2, *array.shape, 3))
    assert_as_on_the_cpu(Array(gpu, wide, 0, 0), wide)
    expected = unscaled(array, 3.0)
    assert ng.unscale_(on_gpu, 3.0) == (not np.isfinite(expected).all())
    assert_same_values(array, expected)


@pytest.mark.parametrize("shift", range(0, 8, 3))
@pytest.mark.parametrize("out_shift", range(4))
def test_source_and_target_at_any_offset_from_a_vector_edge(gpu, shift, out_shift):
    array, out = values(30_000, dtype=np.float16), gpu.array(np.zeros(30_000, np.float32))
    ng.unscale(gpu.array(array)[shift:][:29_000], 3.0, out=out[out_shift:][:29_000])
    expected = np.zeros(30_000, np.float32)
    expected[out_shift:][:29_000] = unscaled(array[shift:][:29_000], 3.0, np.float32)
    assert_same_values(out.get(), expected)


@pytest.mark.parametrize("call", [ng.all_finite, ng.scan, ng.check])
def test_hundreds_of_tensors_cost_one_launch_per_format_and_one_wait(gpu, call):
    x = [gpu.array(values(n, dtype=[np.float32, np.float16][n % 2])) for n in range(300)]
    _, launches, waits = counting(gpu, lambda: call(x))
    assert (len(launches), waits) == (2, 1)


def test_unscale_waits_only_when_its_answer_is_read(gpu):
    x, scale = gpu.array(values(50, (3, INF))), gpu.array(np.float32([2]))
    found, launches, waits = counting(gpu, lambda: ng.unscale_([x], scale))
    assert (len(launches), waits) == (1, 0)
    assert (bool(found | False), repr(found), gpu.waits) == (True, "True", 1)
    assert x.get()[0] == values(50)[0] / 4


def test_a_bad_scale_on_the_device_sets_found_inf_and_scales_nothing(gpu):
    x = gpu.array(values(5))
    assert ng.unscale_(x, gpu.array(np.float32([-1])))
    assert_same_values(x.get(), values(5))


def test_a_tensor_lives_until_its_kernel_is_done_and_no_longer(gpu):
    x = gpu.array(values(5))
    alive, found = weakref.ref(x), ng.unscale_(x, 2.0)
    del x
    gc.collect()
    assert alive() is not None
    assert not found
    assert alive() is None


def test_work_follows_what_is_queued_on_the_owners_stream(gpu):
    x = gpu.array(values(5), stream=7)
    assert ng.all_finite(x)
    gpu.enqueue(7, lambda: x.values.fill(NAN))
    assert not ng.all_finite(x)
    assert gpu.launches[-1] == ("find_4", 0, 7)


def test_a_source_and_a_scale_on_other_streams_are_waited_for(gpu):
    x, scale, out = (gpu.array(np.ones(1, np.float32), stream=n) for n in (7, 8, 9))
    ng.all_finite(x)
    gpu.enqueue(7, lambda: x.values.fill(12))
    gpu.enqueue(8, lambda: scale.values.fill(4))
    ng.unscale(x, scale, out=out)
    gpu.enqueue(7, lambda: x.values.fill(NAN))
    x.get()
    assert out.get().tolist() == [3]


def test_a_nest_may_span_the_cpu_and_several_gpus(gpu):
    x = {"cpu": np.full(2, 8.0), "a": gpu.array([8.0, 8], 0), "b": gpu.array([8.0, NAN], 1)}
    report = ng.scan(x)
    assert [stats.device for stats in report.values()] == ["cpu", "cuda:0", "cuda:1"]
    assert "b[1]  8  [nan]" in str(report)
    assert ng.unscale_(x, gpu.array([2.0], 1))
    assert (x["cpu"][0], x["a"].get()[0], x["b"].get()[0]) == (4, 4, 4)
    assert ({device for _, device, _ in gpu.launches}, gpu.device) == ({0, 1}, 0)


def assert_falls_back_with_one_warning(gpu, reason):
    x = gpu.array(values(20_001, (20_000, NAN)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not ng.all_finite([gpu.array(np.float16([1])), x])
        assert ng.stats(x).first_bad == (20_000,)
        assert ng.unscale_(x[::2], 2.0)
    assert (x.get()[:2] / values(2)).tolist() == [0.5, 1]
    assert [reason in str(warning.message) for warning in caught] == [True]


def test_kernels_that_do_not_compile_give_way_to_a_host_copy(gpu, monkeypatch):
    def refuse(*_):
        raise RuntimeError("nvrtc: unsupported architecture")

    monkeypatch.setattr("cupy.RawKernel", refuse)
    assert_falls_back_with_one_warning(gpu, "unsupported architecture")
    with pytest.raises(AssertionError, match="never run"):
        testing.check_backend(gpu.backend, "the_kernels_are_in_use")


def test_a_lack_of_memory_is_not_held_against_the_kernels(gpu, monkeypatch):
    def full(*_):
        raise MemoryError

    x = gpu.array([NAN])
    with monkeypatch.context() as patch:
        patch.setattr("cupy.empty", full)
        with pytest.warns(RuntimeWarning, match="MemoryError"):
            assert not ng.all_finite(x)
    assert not ng.all_finite(x)
    assert gpu.launches


def test_a_scale_inside_a_target_is_read_before_it_is_overwritten(gpu):
    x = gpu.array(np.full(100_000, 2, np.float32))
    skipped = 0 + ng.unscale_(x, x[-1:])
    assert (skipped, set(x.get().tolist())) == (0, {1})


def test_the_users_current_stream_is_left_as_it_was(gpu):
    gpu.stream = 5
    ng.unscale(gpu.array([1.0], stream=7), 2.0)
    assert gpu.stream == 5


def test_kernels_that_miss_the_last_element_fail_their_self_check(gpu, build_for_host):
    faulty = driver.source().replace("position < end;", "position < end - 1;")
    gpu.library = build_for_host(faulty)
    assert_falls_back_with_one_warning(gpu, "self-check")
