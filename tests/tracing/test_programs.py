"""Programs with a known culprit, and programs that must raise no alarm."""

import jax  # noqa: F401
import paddle  # noqa: F401
import pytest

import nanguard as ng
from support import programs
from support.programs import faulty, healthy, remedied, reported  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("program", [*programs.FAULTY, *programs.HEALTHY], ids=lambda p: p.__name__)
def test_verdict(program):
    assert programs.judge(program, ng.explain) is None
