"""Each page's examples run in order in one folder, and print what the page shows.

A ``python`` block is run, and a ``text`` block right after it is its output. In a ``console``
block, each ``$ nanguard`` line is run. In any output, ``...`` stands for anything.
"""

import doctest
import re
import shlex
from pathlib import Path

import pytest

from support import run, run_cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)
CONSOLE = re.compile(r"^```console\n(.*?)^```", re.M | re.S)
COMMAND = re.compile(r"^\$ nanguard (.*)\n((?:(?!\$ ).*\n)*)", re.M)
SEPARATOR = "-- end of block --"


def assert_shows(expected, actual):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(expected, actual, flags), actual


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path):
    text = page.read_text()
    if blocks := PYTHON.findall(text):
        script = "".join(f"{code}print({SEPARATOR!r})\n" for code, _ in blocks)
        (tmp_path / "example.py").write_text(script)
        result = run("example.py", cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        for (_, expected), actual in zip(blocks, result.stdout.split(SEPARATOR), strict=False):
            assert_shows(expected, actual)
    for arguments, expected in COMMAND.findall("".join(CONSOLE.findall(text))):
        result = run_cli(*shlex.split(arguments), cwd=tmp_path)
        assert_shows(expected, result.stdout + result.stderr)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
