"""``pytest --nanguard``. Every run of pytest loads this file, so it imports nothing of weight."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

_MARKER = "allow_nonfinite"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("nanguard").addoption(
        "--nanguard",
        action="store_true",
        help="trace each test, and fail it if a computed NaN or Inf reaches a loss, a "
        "gradient or a weight, or stays in the test's variables",
    )


def pytest_configure(config: pytest.Config) -> None:
    about = "this test computes NaN or Inf on purpose, so --nanguard does not trace it"
    config.addinivalue_line("markers", f"{_MARKER}: {about}")
    if config.getoption("nanguard"):
        from .hooks import Hooks

        config.pluginmanager.register(Hooks(_MARKER), "nanguard-hooks")
