import dataclasses
import logging
import pickle

import numpy as np
import pytest
import torch

import nanguard as ng
from support import INF, NAN, run_python, values

MIXED = {"healthy": values(4), "huge": values(4, (1, 7e4)), "broken": values(4, (2, NAN))}


def test_check_returns_its_argument():
    array, nest = values(3), {"a": [values(3)]}
    assert ng.check(array) is array
    assert ng.check(nest) is nest
    assert ng.check(x for x in (1.0, 2.0)) == [1.0, 2.0]


def test_the_error_shows_counts_range_mean_index_and_neighbours():
    array = np.arange(20, dtype=np.float32).reshape(2, 10)
    array[1, 4], array[1, 9] = NAN, -INF
    with pytest.raises(ng.NonFiniteError) as caught:
        ng.check(array, "logits")
    lines = [line.split() for line in str(caught.value).splitlines()]
    assert lines[0] == ["NaN", "and", "Inf", "in", "'logits'"]
    mean = f"{array[np.isfinite(array)].mean():.4g}"
    assert ["logits", "float32", "2×10", "1", "1", "1", "0", "18", mean, "[1,", "4]"] in lines
    assert ["logits[1,", "4]", "11", "12", "13", "[nan]", "15", "16", "17"] in lines


def test_the_error_fits_a_screen_however_many_tensors_are_bad():
    with pytest.raises(ng.NonFiniteError, match="492 more") as caught:
        ng.check([NAN] * 500)
    assert len(str(caught.value).splitlines()) < 24
    assert len(caught.value.report.bad) == 500


def test_the_error_is_a_value_and_floating_point_error_and_survives_pickling():
    with pytest.raises(FloatingPointError) as caught:
        ng.check(MIXED)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, ValueError)
    assert (str(copy), copy.report, copy.finding) == (str(caught.value), ng.scan(MIXED), None)


@pytest.mark.parametrize(
    ("levels", "shown"),
    [
        (["warn", 1], {"broken"}),
        (["overflow", "2"], {"broken", "huge"}),
        ([" ALL ", 3], {"broken", "huge", "healthy"}),
    ],
)
def test_each_level_prints_its_tensors_and_goes_on(levels, shown, caplog):
    for level in levels:
        caplog.clear()
        assert ng.check(MIXED, level=level) is MIXED
        (record,) = caplog.records
        assert (record.name, record.levelno) == ("nanguard", logging.WARNING)
        assert {name for name in MIXED if name in record.getMessage()} == shown


@pytest.mark.parametrize("level", ["raise", "warn", "overflow"])
def test_healthy_tensors_print_nothing(level, caplog):
    ng.check([np.float16(65504), np.array([10**9])], level=level)
    assert not caplog.records


def test_the_level_defaults_to_the_environment(monkeypatch):
    monkeypatch.setenv("NANGUARD_LEVEL", "warn")
    assert ng.check(INF) == INF
    with pytest.raises(ng.NonFiniteError):
        ng.check(INF, level=0)
    monkeypatch.setenv("NANGUARD_LEVEL", "loud")
    with pytest.raises(ValueError, match="NANGUARD_LEVEL='loud'"):
        ng.check(1.0)


@pytest.mark.parametrize("level", ["loud", 4, -1, True, 1.5, []])
def test_a_bad_level_lists_the_good_ones(level):
    with pytest.raises(ValueError, match=r"raise \(0\), warn"):
        ng.check(values(3), level=level)


@pytest.mark.parametrize("setup", ["", "import logging; logging.basicConfig()"])
def test_printing_is_visible_once_with_or_without_logging_set_up(setup):
    result = run_python(f"{setup}\nimport nanguard; nanguard.check(2.5, 'lr', level='all')")
    assert (result.stdout, result.stderr.count("nanguard: Clean")) == ("", 1)


def test_other_ranks_print_findings_but_no_summaries(monkeypatch, caplog):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    ng.check(1.0, level="all")
    assert not caplog.records
    ng.check(MIXED, level="all")
    assert "'broken' on rank 3" in caplog.text
    assert "healthy" not in caplog.text


@pytest.mark.parametrize("skip", ["enc", "*.w", ["x", "enc.[0-9].w"], "model.enc.0"])
def test_skip_takes_patterns_and_prefixes(skip):
    x = {"enc": [{"w": NAN}], "encore": 1.0}
    assert ng.check(x, "model", skip=skip) is x
    with pytest.raises(ng.NonFiniteError, match="encore"):
        ng.check({**x, "encore": NAN}, "model", skip=skip)


def test_skip_passes_over_unreadable_objects_and_takes_brackets_literally():
    assert ng.scan({"fn": print, "a[0]": NAN, "w": 1.0}, skip=["fn", "a[0]"]).ok


@pytest.mark.parametrize("arguments", [{"skip": 3}, {"skip": [None]}, {"name": values(3)}])
def test_bad_arguments_are_type_errors(arguments):
    with pytest.raises(TypeError, match=next(iter(arguments))):
        ng.check(values(3), **arguments)


def test_stats_takes_one_tensor_and_is_immutable():
    with pytest.raises(TypeError, match="scan"):
        ng.stats([values(3)])
    with pytest.raises(dataclasses.FrozenInstanceError):
        ng.stats(values(3)).num_nan = 1


def with_buffer(name, content):
    model = torch.nn.Linear(2, 2)
    model.register_buffer(name, torch.tensor(content))
    return model


@pytest.mark.parametrize(
    ("name", "content"), [("mask", [0, -INF]), ("min_val", [INF, INF]), ("runningMax", -INF)]
)
def test_deliberate_inf_in_a_buffer_is_a_note_unless_strict(name, content):
    model = with_buffer(name, content)
    report = ng.scan(model)
    assert (report.ok, list(report.notes)) == (True, [name])
    assert ng.check(model) is model
    assert not ng.all_finite(model)
    assert not ng.scan({name: torch.tensor(content)}).ok
    assert list(ng.scan(model, strict=True).bad) == [name]
    with pytest.raises(ng.NonFiniteError):
        ng.check(model, strict=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mask", [0, -INF, NAN]),
        ("mask", [0, -INF, 1]),
        ("mask", [0, INF]),
        ("mask", [-INF, -INF]),
        ("running_var", [INF, INF]),
        ("max_val", INF),
        ("min_val", [INF, 1]),
        ("gamin", INF),
    ],
)
def test_other_inf_in_a_buffer_fails(name, content):
    with pytest.raises(ng.NonFiniteError, match=name):
        ng.check(with_buffer(name, content))


def test_a_parameter_is_never_a_mask():
    model = torch.nn.ParameterDict({"mask": torch.tensor([0, -INF])})
    assert list(ng.scan(model).bad) == ["mask"]
