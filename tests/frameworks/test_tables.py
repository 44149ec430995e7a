"""Tables with columns of every kind, and SciPy's sparse arrays."""

import datetime
import decimal

import numpy as np
import pytest

import nanguard as ng
from support import INF, NAN


@pytest.fixture(params=["pandas.DataFrame", "polars.DataFrame", "pyarrow.table"])
def table(request):
    library, name = request.param.split(".")
    return getattr(pytest.importorskip(library), name)


def test_each_numeric_column_is_read(table):
    report = ng.scan(
        table(
            {
                "text": ["nan", None],
                "day": [datetime.date(2020, 1, 1), None],
                "words": [["a"], []],
                "count": [1, 2],
                "ratio": [1.0, INF],
                "age": [None, 3],
                "flag": [True, None],
                "price": [decimal.Decimal("1.5"), None],
                "vector": [[1.0], [2.0, NAN]],
                "point": [{"x": 1.0, "label": "a"}, {"x": NAN, "label": "b"}],
            }
        )
    )
    columns = [name.partition(".")[0] for name in report.bad]
    assert columns == ["ratio", "age", "flag", "price", "vector", "point"]
    assert (report["ratio"].first_bad, report["age"].first_bad) == ((1,), (0,))
    assert not report.unread
    assert ng.all_finite(table({"text": ["a", None], "x": [1.0, 2.0], "flag": [True, False]}))


def test_a_table_of_numbers_is_one_tensor(table):
    assert ng.stats(table({"a": [1.0, 2.0], "b": [3.0, NAN]})).first_bad == (1, 1)


@pytest.mark.parametrize("library", ["polars.DataFrame", "pyarrow.table"])
def test_a_column_of_lists_is_one_tensor(library):
    module, name = library.split(".")
    columns = {
        "even": [[1.0, 2.0], [3.0, 4.0], [5.0, NAN], [7.0, 8.0]],
        "ragged": [[1.0], [], None, [2.0, 3.0, INF]],
        "missing": [[1], [2, None], [], []],
        "healthy": [[1.0], [], None, [2.0, 3.0]],
        "deep": [[[1.0]], [], [[2.0], [3.0, NAN]], None],
        "points": [[{"x": 1.0}], [], None, [{"x": NAN}]],
    }
    table = getattr(pytest.importorskip(module), name)(columns)
    assert {name: stats.first_bad for name, stats in ng.scan(table).items()} == {
        "even": (2, 1),
        "ragged": (3, 2),
        "missing": (1, 1),
        "healthy": None,
        "deep": (2, 1),
        "points.x": (1,),
    }
    assert ng.all_finite([table[:1], table[:0], table["healthy"][1:3]])
    assert not ng.all_finite(table["ragged"][1:])


def test_arrows_encodings():
    pa = pytest.importorskip("pyarrow")
    columns = {
        "kind": pa.array(["a", None]).dictionary_encode(),
        "coded": pa.array([1.0, NAN]).dictionary_encode(),
        "half": pa.array(np.array([1, INF], np.float16)),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[1, 2], [3, NAN]])),
        "map": pa.array([[("a", 1.0)], [("b", NAN)]], pa.map_(pa.string(), pa.float64())),
    }
    for x in pa.table(columns), pa.record_batch(columns):
        report = ng.scan(x)
        assert [name.partition(".")[0] for name in report.bad] == list(columns)[1:]
        assert not report.unread


def test_a_record_array_with_text():
    records = np.array([("a", "b", 1.0), ("c", None, NAN)], "U1, O, f4")
    assert {name: stats.first_bad for name, stats in ng.scan(records).items()} == {"f2": (1,)}


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "dia", "lil", "dok"])
@pytest.mark.parametrize("kind", ["array", "matrix"])
def test_every_sparse_format(layout, kind):
    make = getattr(pytest.importorskip("scipy.sparse"), f"{layout}_{kind}")
    options = {"blocksize": (2, 2)} if layout == "bsr" else {}
    dense = np.diag([2.0, 4, 6, 8])
    assert ng.all_finite([make(dense, **options), make((4, 4))])
    result, found = ng.unscale(make(dense, **options), 2.0)
    assert (type(result), result.toarray().tolist(), found) == (make, (dense / 2).tolist(), False)
    if layout in ("coo", "csr", "csc", "bsr"):
        ng.unscale_(result, 2.0)
        assert result.toarray().tolist() == (dense / 4).tolist()
    dense[1, 0], dense[0, 3], dense[3, 2] = NAN, INF, NAN
    stats = ng.stats(make(dense, **options))
    assert (stats.shape, stats.num_nan, stats.num_inf, stats.first_bad) == ((4, 4), 2, 1, (0, 3))


def test_the_padding_of_a_diagonal_is_no_value():
    sparse = pytest.importorskip("scipy.sparse")
    matrix = sparse.dia_array(([[NAN, 1, 2]], [1]), shape=(3, 3))
    assert np.isfinite(matrix.toarray()).all()
    assert ng.all_finite(matrix)
