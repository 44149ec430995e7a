"""The route of a JAX array on a device with no backend, for which the CPU's devices stand in."""

import jax
import numpy as np
import pytest

from nanguard.frameworks.jax import operators, placement
from nanguard.testing import cases
from nanguard.testing.subject import Subject

pytestmark = pytest.mark.filterwarnings("error:nanguard")


@pytest.fixture(autouse=True)
def as_tpus(monkeypatch):
    monkeypatch.setattr(placement, "name_of", lambda device: f"tpu:{device.id}")


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("case", cases.ALL)
def test_conformance(case, x64):
    with jax.enable_x64(x64):
        cases.ALL[case](Subject(operators.for_kind("tpu"), jax.device_put))
