"""Each page's examples run in order in one folder, and print what the page shows.

A ``python`` block is run, and a ``text`` block right after it is its output. In a ``console``
block, each ``$ nanguard`` line is run. In any output, ``...`` stands for anything.
"""

import doctest
import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from nanguard.guard import policy
from nanguard.tracing.causes import Code
from support import run

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)
CONSOLE = re.compile(r"^```console\n(.*?)^```", re.M | re.S)
COMMAND = re.compile(r"^\$ nanguard (.*)\n((?:(?!\$ ).*\n)*)", re.M)
SEPARATOR = "-- end of block --"


def assert_shows(expected, actual):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(expected, actual, flags), actual


def on_the_screen(arguments, folder):
    """What a command prints to both streams, in the order in which a person sees it."""
    command = [sys.executable, "-I", "-u", "-m", "nanguard", *shlex.split(arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    output = subprocess.run(command, cwd=folder, text=True, timeout=240, **streams).stdout
    assert "Traceback" not in output
    assert "internal error" not in output
    return output.replace(f"{SEPARATOR}\n", "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path):
    text = page.read_text()
    for name in re.findall(r"^import (keras|tensorflow)", text, re.M):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")
    if blocks := PYTHON.findall(text):
        script = "".join(f"{code}print({SEPARATOR!r})\n" for code, _ in blocks)
        (tmp_path / "example.py").write_text(script)
        result = run("example.py", cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        for (_, expected), actual in zip(blocks, result.stdout.split(SEPARATOR), strict=False):
            assert_shows(expected, actual)
    for arguments, expected in COMMAND.findall("".join(CONSOLE.findall(text))):
        assert_shows(expected, on_the_screen(arguments, tmp_path))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")} - {"index.md"}


def table(page, heading):
    """The cells of each row of the table whose first column has this heading."""
    text = (ROOT / "docs" / page).read_text()
    rows = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", text, re.M)[1]
    return [row.split("|")[1:-1] for row in rows.splitlines()]


def names_in(cell):
    return re.findall("`([^`]+)`", cell)


def test_the_table_of_codes_is_whole():
    assert [names_in(code)[0] for code, _ in table("findings.md", "Code")] == list(Code)


def test_the_table_of_states_is_the_policys():
    listed = {
        (policy.Stage[names_in(stage)[0]], policy.Seen[seen]): policy.Stage[names_in(move)[-1]]
        for stage, _, moves in table("architecture.md", "Stage")
        for move in moves.split(";")
        for seen in names_in(move)[:-1]
    }
    assert listed == policy.TRANSITIONS
    explained = {name for seen, *_ in table("architecture.md", "Seen") for name in names_in(seen)}
    assert explained == set(policy.Seen.__members__)


@pytest.mark.parametrize("package", ["", "tracing/", "guard/"])
def test_the_architecture_lists_each_part_that_there_is(package):
    rows = table("architecture.md", f"In `{package or 'nanguard/'}`")
    listed = {name.rstrip("/") for names, _ in rows for name in names_in(names)}
    found = (ROOT / "nanguard" / package).iterdir()
    assert listed == {each.name for each in found if not each.name.startswith(("_", ".", "py."))}
