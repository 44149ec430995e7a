import array as stdlib_array
import ctypes
import datetime

import numpy as np
import pandas as pd
import pytest
import torch

import nanguard as ng
from support import INF, NAN, assert_stats, values


def offering(source, *methods):
    """An object of an unknown library, with these of ``source``'s protocols and no others."""
    return type("Foreign", (), {name: staticmethod(getattr(source, name)) for name in methods})()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_dlpack(dtype):
    tensor = torch.from_numpy(values((4, 6), ((3, 2), NAN))).to(dtype)[1:, ::2].T
    foreign = offering(tensor, "__dlpack__", "__dlpack_device__")
    assert_stats(ng.stats(foreign), tensor.double().numpy())


def test_dlpack_memory_is_written_unless_it_is_read_only():
    array = np.full(3, 4.0)
    ng.unscale_(offering(array, "__dlpack__", "__dlpack_device__"), 2.0)
    array.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ng.unscale_(offering(array, "__dlpack__", "__dlpack_device__"), 2.0)
    assert array.tolist() == [2, 2, 2]


def test_array_protocol_takes_over_when_dlpack_refuses():
    array = values(5, (3, INF), dtype=">f4")
    assert_stats(ng.stats(offering(array, "__dlpack__", "__array__")), array)


def test_a_write_that_might_go_to_a_copy_is_refused():
    with pytest.raises(ValueError, match="read-only"):
        ng.unscale_(offering(values(3), "__array__"), 2.0)


@pytest.mark.parametrize(
    "make",
    [
        lambda v: stdlib_array.array("f", v),
        lambda v: (ctypes.c_double * 2)(*v),
        lambda v: np.array(v).data,
    ],
)
def test_buffer_protocol(make):
    x = make([4.0, NAN])
    assert ng.stats(x).first_bad == (1,)
    assert ng.unscale_(x, 2.0)
    assert x[0] == 2


def test_an_export_that_fails_is_never_clean():
    tensor = torch.ones(3, requires_grad=True)
    for method in ("__dlpack__", "__array__"):
        with pytest.raises(TypeError, match="grad"):
            ng.all_finite(offering(tensor, method))


def test_pandas():
    array = values((4, 3), ((2, 1), NAN))
    assert_stats(ng.stats(pd.DataFrame(array)), array)
    assert_stats(ng.stats(pd.Series(array[:, 1])), array[:, 1])
    frame = pd.DataFrame(
        {
            "name": ["a", "b"],
            "kind": pd.Categorical(["x", "y"]),
            "when": pd.to_datetime(["2020-01-01", "2020-01-02"]),
            "day": [datetime.date(2020, 1, 1), None],
            "month": pd.period_range("2020-01", periods=2, freq="M"),
            "band": pd.cut([1, 5], 2),
            "boxed": pd.Series([1.0, None], dtype=object),
            "age": pd.array([3, None], "Int64"),
            "ratio": [INF, 1.0],
            "count": [1, 2],
        }
    )
    report = ng.scan(frame)
    assert list(report) == [*report.bad, "count"] == ["boxed", "age", "ratio", "count"]
    assert not report.unread
