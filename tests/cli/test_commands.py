import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest

import nanguard as ng
from nanguard.cli import main
from support import INF, NAN, run_cli, run_python, values

NO_FRAMEWORKS = 'import sys; sys.modules.update(dict.fromkeys(["torch", "jax", "paddle"]))\n'


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("clean.npz", small=values(3), large=np.array([1e6]), mask=np.array([0, -INF]))
    np.savez("bad.npz", small=values(3), broken=values((4, 4), ((2, 3), NAN)))


@pytest.mark.parametrize(
    ("arguments", "status", "shown", "hidden"),
    [
        ("clean.npz", 0, "Clean", "small"),
        ("clean.npz --all", 0, "small", "NaN in"),
        ("clean.npz --level overflow", 0, "would overflow float16", "small"),
        ("clean.npz --strict", 1, "Inf in 'mask'", "Clean"),
        ("bad.npz", 1, "[2, 3]", "small"),
        ("bad.npz --level 1", 1, "broken", "small"),
        ("bad.npz --skip x --skip bro*", 0, "Clean", "broken"),
        ("bad.npz gone.npz", 2, "No such file", "Clean"),
        (".", 1, "bad.npz:broken", "Clean"),
    ],
)
def test_scan(arguments, status, shown, hidden, capsys):
    assert main(["scan", *arguments.split()]) == status
    out, err = capsys.readouterr()
    assert (shown in out, hidden in out, err) == (True, False, "")


def test_json_is_all_that_goes_to_stdout_and_no_framework_is_needed():
    code = "from nanguard.cli import main; assert main(['scan', '--json', 'bad.npz']) == 1"
    result = run_python(NO_FRAMEWORKS + code)
    assert ng.Report.from_json(result.stdout) == ng.scan("bad.npz")
    assert result.stderr == ""


def test_json_is_printed_even_when_nothing_could_be_read(capsys):
    assert main(["scan", "--json", "gone.npy"]) == 2
    assert list(json.loads(capsys.readouterr().out)["unread"]) == ["gone.npy"]


@pytest.mark.parametrize("arguments", ["", "scan", "frobnicate", "scan clean.npz --level loud"])
def test_misuse_has_status_2_and_no_traceback(arguments):
    result = run_cli(*arguments.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert "error" in result.stderr


def test_progress_goes_to_a_terminal_on_stderr():
    reader, writer = pty.openpty()
    command = [sys.executable, "-I", "-m", "nanguard", "scan", "--json", "clean.npz"]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=writer, env={"TERM": "xterm"})
    assert b"Scanning" in os.read(reader, 1 << 16)
    assert json.loads(result.stdout)["ok"]
    os.close(reader), os.close(writer)


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-I", "-m", "nanguard", "scan", "--all", "clean.npz"]
    assert subprocess.run(command, stdout=writer, stderr=subprocess.PIPE).stderr == b""
    os.close(writer)


def test_the_demo_overflows_recovers_and_rolls_back_with_numpy_alone():
    code = "from nanguard.cli import main; sys.exit(main(['demo']))"
    result = run_python(NO_FRAMEWORKS + code)
    assert (result.returncode, result.stderr) == (0, "")
    overflow, recovery, rollback = re.split(r"^[23]\. ", result.stdout, flags=re.M)
    assert "Inf from matmul" in overflow
    assert "the largest float16 is 65504" in overflow

    first, *_, last = rows_of_numbers(recovery)
    assert last[1] < first[1] / 50
    assert last[3] > 0

    assert "The run diverged" in rollback
    assert "rollback 1 of 3" in rollback
    first, at_the_jump, *_, last = rows_of_numbers(rollback)
    assert at_the_jump[1] == at_the_jump[2], "the two runs are the same one until then"
    assert np.isnan(last[1])
    assert last[2] < first[2] / 50


def rows_of_numbers(text):
    return [list(map(float, row.split())) for row in re.findall(r"^ +\d+ .*", text, re.M)]
