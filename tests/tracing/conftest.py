import inspect

import pytest


@pytest.fixture
def marked():
    """The number of the line in the calling test that ends with ``# here``."""

    def find(mark="# here"):
        lines, first = inspect.getsourcelines(inspect.stack(0)[1].frame.f_code)
        return first + next(n for n, line in enumerate(lines) if line.rstrip().endswith(mark))

    return find
