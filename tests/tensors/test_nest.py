import collections
import dataclasses
import decimal
import fractions
import gc
import pathlib
import types
import weakref

import numpy as np
import pytest

import nanguard as ng
from support import INF, NAN, values


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    images: np.ndarray
    label: str = "cat"


Pair = collections.namedtuple("Pair", ["left", "right"])


def test_names_are_dotted_paths():
    a = values(3)
    x = {
        "batch": Batch(a),
        "pair": Pair(a, [a, None, "text", b"bytes", 2.5]),
        "queue": collections.deque([a]),
        "proxy": types.MappingProxyType({7: a}),
        "words": np.array(["nan"]),
    }
    names = ["batch.images", "pair.left", "pair.right.0", "pair.right.4", "queue.0", "proxy.7"]
    assert list(ng.scan(x)) == names


def test_pairs_from_an_iterator_go_by_their_names():
    assert list(ng.scan(iter([("w", values(2)), ("b", values(2))]))) == ["w", "b"]


def test_tensors_with_one_name_do_not_hide_each_other():
    report = ng.scan({"a": {"b": NAN}, "a.b": 1.0, 1: 1.0, "1": INF})
    assert list(report) == ["a.b", "a.b#2", "1", "1#2"]
    assert list(report.bad) == ["a.b", "1#2"]


@pytest.mark.parametrize(
    "number",
    [0, True, 10**400, 1.5, 2j, np.float16(3), fractions.Fraction(1, 3), decimal.Decimal(7)],
)
def test_finite_numbers(number):
    assert ng.all_finite(number) is True
    assert ng.scan([number]).ok


@pytest.mark.parametrize(
    "number", [NAN, -INF, complex(0, INF), np.float32(NAN), decimal.Decimal("sNaN")]
)
def test_non_finite_numbers(number):
    assert ng.all_finite(number) is False
    assert ng.all_finite([1, number, 2.0]) is False
    assert ng.stats(number).first_bad == ()


def test_a_nest_that_contains_itself_ends():
    nodes = [{"value": 1.0} for _ in range(30)]
    for node in nodes:
        node["all"] = list(nodes)
    nodes[-1]["value"] = NAN
    assert not ng.all_finite(nodes)
    assert (len(ng.scan(nodes)), len(ng.scan(nodes).bad)) == (30, 1)
    with pytest.raises(ValueError, match="contains itself"):
        ng.unscale(nodes, 2.0)


def test_depth_is_not_limited_by_recursion():
    x = NAN
    for _ in range(5000):
        x = [x]
    assert not ng.all_finite(x)


def test_a_shared_container_is_reported_under_each_name():
    shared = {"w": NAN}
    assert list(ng.scan({"a": shared, "b": shared}, skip="a.w").bad) == ["b.w"]


@pytest.mark.parametrize("call", [ng.all_finite, ng.check, lambda x: ng.unscale_(x, 2.0)])
def test_an_unknown_object_is_an_error_that_names_it(call):
    with pytest.raises(TypeError, match=r"'cfg\.thing'.*SimpleNamespace"):
        call({"bad": values(2, (0, NAN)), "cfg": {"thing": types.SimpleNamespace()}})


def test_scan_lists_an_unknown_object_as_unread():
    report = ng.scan({"w": values(2), "thing": object()})
    assert not report.ok
    assert "object" in report.unread["thing"]


@pytest.mark.parametrize("x", ["model.npy", pathlib.Path("model.npy"), None, b"", np.array(["a"])])
@pytest.mark.parametrize("call", [ng.all_finite, ng.check, ng.stats, lambda x: ng.unscale(x, 2.0)])
def test_what_holds_no_numbers_is_an_error_alone(call, x):
    with pytest.raises(TypeError, match="expected tensors"):
        call(x)


@pytest.mark.parametrize("call", [ng.all_finite, ng.check, ng.scan, lambda x: ng.unscale_(x, 2.0)])
def test_an_iterator_that_yields_nothing_is_an_error(call):
    with pytest.raises(ValueError, match="yielded nothing"):
        call(iter([]))


def test_a_generator_that_reuses_its_buffer_has_each_item_checked():
    def batches():
        buffer = np.zeros(3)
        for value in (1, NAN, 2):
            buffer[:] = value
            yield buffer

    assert not ng.all_finite(batches())
    assert list(ng.scan(batches()).bad) == ["1"]
    with pytest.raises(ng.NonFiniteError):
        ng.check(batches())


def test_unscale_returns_a_nest_like_its_input():
    four = np.full(1, 4.0)
    x = collections.defaultdict(list, a=Pair(four, None), b=(Batch(four), 8.0), c=iter([four]))
    result, _ = ng.unscale(x, 2.0)
    assert result.default_factory is list
    assert result == {"a": Pair(2, None), "b": (Batch(2), 4.0), "c": [2]}
    assert (type(result["a"]), x["a"].left) == (Pair, 4)


@pytest.mark.parametrize("call", [ng.all_finite, ng.check, ng.scan, lambda x: ng.unscale(x, 2.0)])
def test_no_tensor_is_kept_alive(call):
    array = values(3)
    alive = weakref.ref(array)
    gc.disable()
    try:
        call({"a": [array]})
        del array
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("call", [ng.all_finite, ng.check, ng.scan])
def test_a_nest_of_nothing_but_paths_is_not_clean(call):
    with pytest.raises(TypeError, match="list of paths"):
        call([[__file__], None])
    assert ng.all_finite({"file": __file__, "loss": 1.0})
    assert ng.all_finite({"label": collections.UserString("cat")})
