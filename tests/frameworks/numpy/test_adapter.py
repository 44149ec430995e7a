import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import nanguard as ng
from support import INF, NAN, assert_stats, values


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_masked_array_is_its_unmasked_values(order):
    data = np.asarray(values((700, 900), ((0, 1), NAN), ((650, 2), INF)), order=order)
    array = np.ma.MaskedArray(data, np.isnan(data))
    stats = ng.stats(array)
    assert (stats.numel, stats.num_nan, stats.first_bad) == (data.size - 1, 0, (650, 2))
    assert stats.mean == pytest.approx(data[np.isfinite(data)].mean(dtype=np.float64))
    assert not ng.all_finite(array)
    assert ng.all_finite(np.ma.masked_invalid(data))


def test_masked_values_do_not_set_found_inf():
    array = np.ma.masked_invalid([4.0, NAN])
    result, found = ng.unscale(array, 2.0)
    assert (result.tolist(), found) == ([2.0, None], False)
    assert not ng.unscale_(array, 4.0)
    assert array.tolist() == [1.0, None]


def test_records_and_object_arrays_are_nests():
    records = np.zeros(3, [("id", "i1"), ("name", "U2"), ("xy", ">f4", 2)])
    records["xy"][2, 1] = NAN
    objects = np.array([values(2), {"w": INF}, None], object)
    bad = ng.scan({"records": records, "objects": objects}).bad
    assert {name: s.first_bad for name, s in bad.items()} == {
        "records.xy": (2, 1),
        "objects.1.w": (),
    }


def test_raw_bytes_are_not_clean():
    with pytest.raises(TypeError, match="V2"):
        ng.all_finite(np.zeros(3, "V2"))


def test_read_only_and_subclassed_arrays(tmp_path):
    array = values((3, 4), ((1, 2), NAN))
    np.save(tmp_path / "a.npy", array)
    assert_stats(ng.stats(np.load(tmp_path / "a.npy", mmap_mode="r")), array)


def test_strided_arrays_are_not_copied():
    array = np.ones((2048, 2048), ">f4")[::-1, ::2].T
    ng.all_finite(1)
    tracemalloc.start()
    ng.all_finite(array), ng.stats(array), ng.unscale_(array, 2.0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < array.nbytes / 10


@pytest.mark.parametrize("name", [n for n in ml_dtypes.__all__ if n[-1].isdigit() or "_e" in n])
def test_every_type_of_the_installed_ml_dtypes_is_known(name):
    array = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name))
    with np.errstate(all="ignore"):
        wide = array.astype(np.complex128 if "complex" in name else np.float64)
    assert ng.stats(array).num_nan == np.isnan(wide).sum()
