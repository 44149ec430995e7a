"""The conformance suite, on the route that a torch tensor takes where there is no backend."""

import numpy as np
import pytest

import nanguard as ng
from nanguard.devices import registry
from nanguard.frameworks.torch import operators
from nanguard.frameworks.torch.adapter import ADAPTER
from nanguard.testing import cases
from nanguard.testing.subject import Subject

pytestmark = pytest.mark.filterwarnings("error:nanguard")


@pytest.mark.parametrize("case", cases.ALL)
def test_conformance(device, case):
    if registry.backend_for(device) is not None:
        pytest.skip("it has a backend")

    def put(values):
        return ADAPTER.from_numpy(np.array(values, order="C"), device, False).to(device)

    assert ng.all_finite(put(np.float32([1])))
    cases.ALL[case](Subject(operators.for_kind(device), put))
