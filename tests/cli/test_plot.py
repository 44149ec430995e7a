import json
import os
import subprocess
import sys

import pytest
import torch

import nanguard as ng
from nanguard.cli import main
from nanguard.report import events
from nanguard.report.render import plot
from support import NAN, run, run_cli


def train(log, steps, first=0, poisoned=()):
    """Each layer multiplies by 2, and the input is the number of the step, from 1."""
    model = torch.nn.Sequential(
        torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1, bias=False)
    )
    for parameter in model.parameters():
        parameter.data.fill_(2)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    guard = ng.Guard(model, optimizer, on_nonfinite="skip", log=log, log_every=2)
    guard.load_state_dict({**guard.state_dict(), "step": first})

    @guard
    def step(x):
        optimizer.zero_grad()
        model(torch.tensor([x])).sum().backward()
        optimizer.step()

    for number in range(first, steps):
        step(NAN if number in poisoned else number + 1.0)
    return model


def test_the_picture_has_each_layer_the_limit_and_the_incidents(tmp_path):
    train(log := tmp_path / "run.jsonl", 6, poisoned=(3, 5))
    outputs, gradients, weights = plot.figure(plot.Curves.read(events.records(log)), "run").axes
    lines = {line.get_label(): line for line in outputs.lines}
    assert lines["0"].get_xydata().tolist() == [[0, 2], [2, 6], [4, 10]]
    assert lines["1"].get_xydata().tolist() == [[0, 4], [2, 12], [4, 20]]
    assert lines["float16 limit, 65504"].get_ydata()[0] == pytest.approx(65504, 1e-3)
    assert [line.get_xdata()[0] for line in outputs.lines[-2:]] == [3, 5]
    assert "step 3: NaN" in outputs.lines[-2].get_label()
    assert [list(axes.lines[0].get_ydata()) for axes in (gradients, weights)] == [
        [2, 6, 10],
        [2] * 3,
    ]


def test_a_resumed_run_replaces_the_steps_that_it_repeats(tmp_path):
    train(log := tmp_path / "run.jsonl", 9, poisoned=(1, 7))
    with log.open("a") as file:
        file.write('{"version": 1, "ty')
    train(log, 5, first=4)
    curves = plot.Curves.read(events.records(log))
    assert (curves.panels["outputs"]["0"], list(curves.incidents)) == ({0: 2, 2: 6, 4: 10}, [1])


def test_the_command_draws_a_trace_too(tmp_path):
    model = train(None, 0)
    ng.explain(model, torch.tensor([1e38]), log=tmp_path / "trace.jsonl")
    result = run_cli("plot", "trace.jsonl", "-o", "out.svg", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "Drew 2 layers and 1 incident in out.svg\n")
    assert "<svg" in (tmp_path / "out.svg").read_text()


def test_an_overflow_that_did_no_harm_is_marked_too(tmp_path):
    with ng.trace(log=tmp_path / "log"):
        torch.tensor([6e3, 4e4]).half() * 2
    (axes,) = plot.figure(plot.Curves.read(events.records(tmp_path / "log")), "").axes
    assert (axes.lines[-1].get_label(), axes.lines[-1].get_xdata()) == ("NaN or overflow", [0])


LAYERS = {"version": 1, "type": "layers", "step": 0, "gradients": {}, "weights": {}}
GOOD = json.dumps({**LAYERS, "outputs": {"a": 1.0}}) + "\n"


@pytest.mark.parametrize(
    ("text", "output", "says"),
    [
        ("", "out.png", "is empty"),
        ("loss: nan\n", "out.png", "not a nanguard log"),
        ('{"version": 2, "type": "start"}\n', "out.png", "upgrade"),
        ('{"version": 1, "type": "start"}\n', "out.png", "no figures"),
        (json.dumps({**LAYERS, "outputs": {"a": "big"}}), "out.png", "'a' is a str"),
        (GOOD + "{,\n" + GOOD, "out.png", "damaged at byte"),
        (GOOD + "{,\n", "out.png", "damaged at byte"),
        (GOOD, "out.doc", "not supported"),
        (GOOD, "log", "overwrite"),
    ],
)
def test_what_cannot_be_drawn_is_an_error_that_writes_nothing(tmp_path, text, output, says):
    (tmp_path / "log").write_text(text)
    result = run_cli("plot", "log", "-o", output, cwd=tmp_path)
    assert (result.returncode, says in result.stderr) == (2, True), result.stderr
    assert [each.read_text() for each in tmp_path.iterdir()] == [text]


@pytest.fixture
def older(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log").write_text(GOOD)
    (tmp_path / "out.png").write_bytes(b"older")
    return tmp_path / "out.png"


@pytest.mark.parametrize("output", ["out.png", "soft.png", "hard.png", "new.png"])
def test_a_full_disk_leaves_an_older_picture_as_it_was(older, output):
    os.symlink("out.png", "soft.png")
    if output == "hard.png":
        os.link("out.png", "hard.png")
    before = sorted(os.listdir())
    code = f"""if True:
        import resource, sys, matplotlib.figure, nanguard.cli
        sys.dont_write_bytecode = True  # Python would leave half a file.
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, -1))
        raise SystemExit(nanguard.cli.main(["plot", "log", "-o", "{output}"]))
    """
    result = run("-B", "-c", code)
    assert (result.returncode, f"too large: '{output}'" in result.stderr) == (2, True)
    assert (older.read_bytes(), sorted(os.listdir())) == (b"older", before)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_new_picture_keeps_the_links_and_the_permissions_of_the_older(older, link):
    older.chmod(0o640)
    link("out.png", "link.png")
    assert main(["plot", "log", "-o", "link.png"]) == 0
    assert (older.read_bytes()[:4], older.stat().st_mode & 0o777) == (b"\x89PNG", 0o640)
    assert older.samefile("link.png")
    assert sorted(os.listdir()) == ["link.png", "log", "out.png"]


def test_a_first_picture_has_the_usual_permissions_and_needs_its_folder(older, capsys):
    assert main(["plot", "log", "-o", "new.png"]) == 0
    assert os.stat("new.png").st_mode == older.stat().st_mode
    assert main(["plot", "log", "-o", "gone/new.png"]) == 2
    assert "No such file or directory: 'gone/new.png'" in capsys.readouterr().err


def test_the_picture_can_go_to_a_pipe_or_to_a_file_that_is_held_open(older):
    command = [sys.executable, "-I", "-m", "nanguard", "plot", "log", "-o", "/dev/stdout"]
    assert subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout[:4] == b"\x89PNG"
    with older.open("ab+") as held:
        subprocess.run(command, stdout=held, check=True)
        held.seek(0)
        assert held.read(4) == b"\x89PNG"
