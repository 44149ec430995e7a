"""A scan of tensors in memory that finds a bad one does not go over them again."""

import numpy as np
import pytest

import nanguard as ng
from nanguard.devices import dispatch
from nanguard.tensors import fast_path


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_bad_tensor_starts_no_second_pass(monkeypatch, value):
    tensors = {"a": np.ones(5), "b": np.arange(12.0).reshape(3, 4).T, "mask": np.zeros(2)}
    tensors["b"][2, 1] = tensors["mask"][1] = value
    if fast_path.stats([tensors["a"]]) is None:
        pytest.skip("this backend has no fast path")
    walked = ng.scan(tensors, skip="nothing")
    measured, stats = [], dispatch.stats
    monkeypatch.setattr(dispatch, "stats", lambda some: measured.extend(some) or stats(some))
    report = ng.scan(tensors)
    assert report["b"].first_bad == (2, 1)
    assert (report.to_json(), str(report)) == (walked.to_json(), str(walked))
    assert measured == []
