import tracemalloc

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import pytest

import nanguard as ng
from support import INF, NAN, assert_stats, values

# The first block with a bad value does not hold the first bad value.
BAD = values((6, 9, 4), ((2, 0, 0), NAN), ((1, 8, 3), -INF), ((5, 5, 1), 0))


@pytest.mark.parametrize("chunks", [-1, (3, 4, 2), ((1, 0, 5), (7, 2), 4)])
@pytest.mark.parametrize("dtype", [np.float32, ">f8", np.complex64, ml_dtypes.bfloat16])
def test_stats_over_a_grid_of_chunks(chunks, dtype):
    array = BAD.astype(dtype)
    lazy = da.from_array(array, chunks)
    assert_stats(ng.stats(lazy), array)
    assert_stats(ng.stats(lazy.T), array.T)
    assert (ng.all_finite(lazy), ng.all_finite(lazy[3:])) == (False, True)


def test_unknown_chunk_sizes_scalars_and_empty_arrays():
    lazy, keep = da.from_array(BAD, 2), np.arange(9) % 3 != 0
    filtered = lazy[:, da.from_array(keep, 2)]
    assert np.isnan(filtered.shape[1])
    assert_stats(ng.stats(filtered), BAD[:, keep])
    assert_stats(ng.stats(lazy.sum()), np.float32(NAN))
    assert_stats(ng.stats(lazy[:0]), BAD[:0])


def test_masked_values_do_not_count():
    stats = ng.stats(da.ma.masked_array(da.from_array(BAD, 2), np.isinf(BAD)))
    assert (stats.num_inf, stats.first_bad) == (0, (2, 0, 0))


def test_in_a_nest_shared_work_is_done_once():
    calls = []
    shared = da.from_array(BAD, 3).map_blocks(lambda x: calls.append(1) or x, meta=BAD[:0])
    records = da.from_array(np.array([(1, NAN)], [("n", "i4"), ("x", "f4")]))
    nest = {"a": [shared + 1, shared[3:] * 2], "b": records, "text": da.from_array(np.array(["a"]))}
    with dask.config.set(scheduler="sync"):
        report = ng.scan(nest)
    assert (list(report), list(report.bad)) == (["a.0", "a.1", "b.n", "b.x"], ["a.0", "b.x"])
    assert len(calls) == shared.npartitions
    with pytest.raises(ng.NonFiniteError, match=r"a\.0\[1, 8, 3\]"):
        ng.check(nest)


def test_an_array_is_never_computed_whole():
    lazy = da.random.default_rng(0).random((64, 1 << 18), chunks=(1, -1))
    tracemalloc.start()
    with dask.config.set(num_workers=2):
        assert ng.stats(lazy).numel == lazy.size
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < lazy.nbytes / 4


def test_unscale_says_what_to_do_instead():
    with pytest.raises(TypeError, match="divide it by the scale"):
        ng.unscale(da.ones(3), 2.0)
