import json

import pytest
import torch

import nanguard as ng
from nanguard.report import events
from nanguard.report.render import plot
from support import NAN, run_cli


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
