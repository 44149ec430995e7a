"""What plain Python objects hold beside their fields and items."""

import collections
import dataclasses
import functools
import itertools
import types

import numpy as np
import pytest

import nanguard as ng
from nanguard.tensors import nest
from support import INF, NAN


def bad():
    return np.array([1.0, NAN])


@dataclasses.dataclass
class Batch:
    x: np.ndarray


@dataclasses.dataclass(slots=True)
class Slotted:
    x: np.ndarray


class WithSlot(Slotted):
    __slots__ = ("extra", "unset")


class Record(dict):
    pass


class Items(list):
    pass


class Point(collections.namedtuple("Point", "x")):
    pass


class Table(collections.UserDict):
    pass


HOLDERS = {
    "dataclass": Batch,
    "slots": WithSlot,
    "dict": lambda x: Record(x=x),
    "ordered": lambda x: collections.OrderedDict(x=x),
    "list": lambda x: Items([x]),
    "namedtuple": Point,
    "mapping": lambda x: Table(x=x),
}
holders = pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)


@holders
@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda x: x, "extra"),
        (lambda x: {"k": [None, x]}, "extra.k.1"),
        (lambda x: types.SimpleNamespace(inner=x), "extra.inner"),
        (lambda x: lambda: x, "extra.x"),
    ],
)
def test_an_attribute_is_read(make, wrap, name):
    holder = make(np.ones(2))
    holder.extra = wrap(bad())
    report = ng.scan(holder)
    assert (list(report.bad), len(report), ng.all_finite(holder)) == ([name], 2, False)


@holders
def test_an_attribute_that_may_be_a_gradient_or_a_constant_is_refused(make):
    holder = make(x := np.full(2, 4.0))
    holder.extra = np.full(2, 4.0)
    for call in ng.unscale, ng.unscale_, lambda x, _: ng.LossScaler().scale(x):
        with pytest.raises(TypeError, match="whether to scale 'extra'"):
            call(holder, 2.0)
    assert x[0] == holder.extra[0] == 4
    holder.extra = {"indices": np.arange(2), "rate": 0.5, "lock": object()}
    assert not ng.unscale_(holder, 2.0)
    assert x[0] == 2


def test_a_second_name_for_a_field_is_counted_and_scaled_once():
    batch = Batch(np.full(2, 4.0))
    batch.alias, batch.me = batch.x, batch
    assert list(ng.scan(batch)) == ["x"]
    result, _ = ng.unscale(batch, 2.0)
    assert result.alias is result.x
    ng.unscale_(batch, 2.0)
    assert result.x[0] == batch.x[0] == 2


def test_a_dict_that_is_its_own_namespace_keeps_no_scaled_gradient():
    record = Record(w=np.full(2, 4.0))
    record.__dict__ = record
    assert list(ng.scan(record)) == ["w"]
    result, _ = ng.unscale(record, 2.0)
    assert result.w[0] == result["w"][0] == 2


def test_a_number_beside_the_fields_may_be_infinite_but_not_nan():
    batch = Batch(np.ones(2))
    batch.limit = INF
    assert list(ng.scan(batch).notes) == ["limit"]
    assert ng.check(batch) is batch
    batch.limit = NAN
    assert list(ng.scan(batch).bad) == ["limit"]


@pytest.mark.parametrize(
    ("name", "is_setting"),
    [("loss", False), ("kl", False), ("grad_norm", False), ("max_norm", True), ("timeout", True)],
)
def test_a_computed_number_beside_the_fields_is_no_setting(name, is_setting):
    batch = Batch(np.ones(2))
    setattr(batch, name, INF)
    assert ng.scan(batch).ok == is_setting


def test_an_attrs_class_is_like_a_dataclass():
    attrs = pytest.importorskip("attrs")
    cls = attrs.make_class("Gradients", ["w", "b"], slots=True, frozen=True)
    assert list(ng.scan(cls(np.ones(2), bad())).bad) == ["b"]
    assert ng.unscale(cls(4.0, 8.0), 2.0)[0] == cls(2.0, 4.0)


def test_linked_records_are_each_read_once():
    batches = [Batch(np.ones(1)) for _ in range(3000)]
    for batch, following in itertools.pairwise(batches):
        batch.following = following
    assert len(ng.scan(batches)) == len(ng.scan(batches[0])) == 3000


def test_the_attributes_of_a_streamed_item_are_read_before_the_next():
    def batches():
        batch = Batch(np.ones(1))
        batch.extra = np.ones(1)
        for value in (1, NAN, 2):
            batch.extra[:] = value
            yield batch

    assert list(ng.scan(batches()).bad) == ["1.extra"]
    assert not ng.all_finite(batches())


def test_functions_in_a_nest_are_read_and_never_scaled():
    held = bad()
    x = {"w": 4.0, "a": len, "b": functools.partial(np.add, held), "c": lambda y=bad(): y}  # noqa: B008
    assert list(ng.scan(x).bad) == ["b.args.0", "c.y"]
    assert ng.unscale(x, 2.0) == (x | {"w": 2.0}, False)
    assert held[0] == 1


@pytest.mark.parametrize("x", [len, {}.values, Batch])
@pytest.mark.parametrize("call", [ng.all_finite, ng.check, ng.stats, lambda x: ng.unscale(x, 2.0)])
def test_a_function_alone_is_an_error(call, x):
    with pytest.raises(TypeError, match="is not a tensor"):
        call(x)


def test_a_copy_of_a_dataclass_has_copies_of_its_tensors():
    batch = Batch(np.ones(2))
    batch.extra = np.ones(2)
    copied = nest.mapped(batch, np.copy)
    batch.extra[:] = NAN
    assert copied.extra.tolist() == [1, 1]


@pytest.mark.parametrize("good_steps", [0, 2])
def test_a_skipped_step_gives_back_the_attributes_of_its_state(good_steps):
    def state_of(x):
        state = Batch(x)
        state.average = x / 2
        return state

    @ng.Guard(on_nonfinite="skip", replay=False)
    def step(state, change):
        return state_of(state.x + change)

    state = state_of(np.ones(3))
    for _ in range(good_steps):
        state = step(state, 1.0)
    state = step(state, NAN)
    assert (state.x[0], state.average[0]) == (1 + good_steps, (1 + good_steps) / 2)
