import gc
import io
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nanguard as ng
from nanguard.cli import main
from nanguard.report import events
from nanguard.report.render import plot
from support import NAN, run, run_cli, run_python

STORED = Path(__file__).parent.parent / "stored"
LIMIT = "float16 limit, 65504"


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


def of_type(log, kind):
    return [record for record in events.records(log) if record["type"] == kind]


def history(log, optimizer=0):
    own = [each for each in of_type(log, "history") if each["optimizer"] == optimizer]
    columns = "steps", "loss", "gradient", "rate"
    return [row for each in own for row in zip(*map(each.get, columns), strict=True)]


def drawn(records):
    """The axes by their titles. The strip of marks has none."""
    picture = plot.figure(plot.Curves.read(records), "run")
    picture.savefig(io.BytesIO(), dpi=20)
    return {axes.get_title("left"): axes for axes in picture.axes}


def legend(axes):
    return [each.get_text() for each in axes.get_legend().texts]


def fit(log, steps, *, jump=None, outlier=None, **options):
    """Gives the guard, and each update's figures as the step itself saw them."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 1))
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.02), []
    guard = ng.Guard(model, optimizer, log=log, on_nonfinite="skip", replay=False, **options)

    @guard
    def step(number, x):
        optimizer.zero_grad()
        (loss := (model(x) - x.sum(1, keepdim=True)).square().mean()).backward()
        size = max(each.grad.abs().max().item() for each in model.parameters())
        optimizer.step()
        seen.append((number, loss.item(), size, optimizer.param_groups[0]["lr"]))

    for number in range(steps):
        optimizer.param_groups[0]["lr"] *= 200 if number == jump else 0.999
        step(number, torch.randn(32, 4) * (1000 if number == outlier else 1))
    return guard, seen


def test_a_healthy_run_logs_every_update_in_few_records(tmp_path):
    guard, seen = fit(log := tmp_path / "log", 25, log_every=10)
    assert (history(log), len(of_type(log, "history"))) == (seen[:21], 3)
    del guard
    gc.collect()
    assert history(log) == seen
    axes = drawn(events.records(log))
    assert list(axes)[:4] == ["Loss", "Largest gradient", "Learning rate", "Layer outputs"]
    for column, panel in enumerate(list(axes.values())[:3], 1):
        assert panel.lines[0].get_xydata().tolist() == [[row[0], row[column]] for row in seen]


def test_the_steps_before_a_warning_are_written_at_once(tmp_path):
    guard, seen = fit(log := tmp_path / "log", 31, outlier=30)
    assert ([each.step for each in guard.warnings], history(log)) == ([30], seen)
    assert not of_type(log, "dropped")


def test_the_steps_before_an_incident_come_before_it_in_the_log(tmp_path):
    train(log := tmp_path / "log", 5, poisoned=(4,))
    *_, last, incident = (each for each in events.records(log) if each["type"] != "layers")
    assert (last["steps"], last["loss"], incident["type"]) == ([3], [16], "incident")


def test_a_dropped_outlier_and_a_rollback_are_logged_once_and_marked(tmp_path, capsys):
    guard, seen = fit(log := tmp_path / "log", 101, outlier=30, jump=70, rollbacks=3)
    assert history(log) == seen
    _, warning = guard.warnings
    (rollback,) = of_type(log, "rollback")
    step, to = rollback["step"], rollback["to"]
    assert (step, f"Went back to step {to}," in warning.outcome) == (warning.step, True)
    axes = drawn(events.records(log))
    assert legend(axes[""]) == [
        "onset, steps 30, 70",
        "warning: outlier-batch, step 30",
        f"warning: diverged, step {step}",
        "outlier's update dropped, step 30",
        f"rollback, step {step} to {to}",
        "steps that were undone",
    ]
    assert {line.get_xdata()[0] for line in axes["Loss"].lines[1:]} == {30, 70, step}
    (shade,) = axes["Loss"].patches
    assert (shade.get_x(), shade.get_width()) == (to, step - to)
    assert main(["plot", str(log), "-o", str(tmp_path / "out.png")]) == 0
    told = "Drew 101 steps, 3 layers, 2 warnings, 1 rollback and 0 incidents in"
    assert capsys.readouterr().out.startswith(told)


def test_each_optimizer_has_its_history_though_no_update_falls_on_a_logged_step(tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizers = [torch.optim.SGD([model.weight], 0.5), torch.optim.SGD([model.bias], 0.25)]

    @ng.Guard(model, optimizers, log=(log := tmp_path / "log"), log_every=4)
    def step(number):
        model(torch.ones(1)).sum().backward()
        for optimizer in optimizers * (number % 2):
            optimizer.step()
            optimizer.zero_grad()

    for number in range(10):
        step(number)
    for number, rate in enumerate([0.5, 0.25]):
        assert [(row[0], *row[2:]) for row in history(log, number)] == [
            (n, 2, rate) for n in (1, 3, 5, 7, 9)
        ]
    assert legend(drawn(events.records(log))["Learning rate"]) == ["optimizer 0", "optimizer 1"]


def test_the_last_updates_are_written_at_exit_and_not_by_a_child_too(tmp_path):
    code = """
        import os, sys, torch, nanguard as ng
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        guard = ng.Guard(model, optimizer, log="log")
        step = guard(lambda: (model(torch.ones(1)).sum().backward(), optimizer.step()))
        step(), step(), step()
        if os.fork():
            os.wait()
            step()
    """
    run_python(code, cwd=tmp_path)
    assert [row[0] for row in history(tmp_path / "log")] == [0, 1, 2, 3]


def test_a_run_ends_in_the_log_before_the_next_begins_and_a_copy_adds_nothing(tmp_path):
    guard, first = fit(log := tmp_path / "log", 5)
    pickle.loads(pickle.dumps(guard._state.watch._journal)).flush()
    second = fit(log, 3, jump=0)[1]
    del guard
    gc.collect()
    assert history(log) == first + second
    rates = drawn(events.records(log))["Learning rate"].lines[0].get_ydata()
    assert list(rates) == [row[3] for row in second]


def losses(values):
    unknown = [None] * len(values)
    columns = {"steps": [*range(len(values))], "loss": values, "gradient": unknown, "rate": unknown}
    return {"version": 1, "type": "history", "optimizer": 0, **columns}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([2.0, 1.0, None, 0.5], "linear"),
        ([0.0, 0.0], "linear"),
        ([0.3, -0.2, 1e-9, -0.4], "linear"),
        ([2.0, 1.0, 1e5, 1e30], "log"),
        ([2.0, 1.0, 1e308], "log"),
        ([1.0, 0.0, -1.0, -2.0, -1e30], "symlog"),
    ],
)
def test_any_loss_is_in_view_and_what_is_unknown_has_no_panel(values, scale):
    ((title, axes),) = drawn([losses(values)]).items()
    known, (low, high) = [min(x, 1e100) for x in values if x is not None], axes.get_ylim()
    assert (title, axes.get_yscale()) == ("Loss", scale)
    assert low <= min(known) <= max(known) <= high


def test_many_marks_are_all_in_the_strip_and_leave_the_legend_short():
    records = [losses([1.0] * 300)]
    for step in range(100, 300, 2):
        finding = {"step": step, "kind": "NaN", "op": f"$op{step}^^$", "module": None}
        records.append({"type": "incident", "step": step, "count": 1, "finding": finding})
        records.append({"type": "rollback", "step": step, "to": step - 10})
    strip, loss = drawn(records).values()
    assert sum(len(line.get_xdata()) for line in strip.lines if line.get_marker() != "None") == 200
    assert legend(strip)[0].endswith("104 to 94, 106 to 96 and 96 more")
    assert (len(legend(strip)), len(loss.lines), len(loss.patches)) == (7, 3, 1)


@pytest.mark.parametrize(
    ("dtype", "is_cast", "limited"),
    [
        (torch.float16, False, ["Layer outputs"]),
        (torch.float16, True, ["Layer outputs", "Layer gradients", "Layer weights"]),
        (torch.bfloat16, True, []),
        (torch.float32, True, []),
    ],
)
def test_the_limit_is_only_on_panels_that_hold_float16(tmp_path, dtype, is_cast, limited):
    model = torch.nn.Linear(2, 2).to(dtype if is_cast else torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @ng.Guard(model, optimizer, log=tmp_path / "log")
    def step():
        with torch.autocast("cpu", torch.float16, enabled=not is_cast):
            output = model(torch.ones(2, dtype=model.weight.dtype))
        output.sum().backward()
        optimizer.step()

    step()
    limits = {
        title: line.get_ydata()[0]
        for title, axes in drawn(events.records(tmp_path / "log")).items()
        for line in axes.lines
        if line.get_label() == LIMIT
    }
    assert limits == dict.fromkeys(limited, pytest.approx(65504, 1e-3))


@pytest.mark.parametrize("name", ["guard-log-1", "trace-log-1"])
def test_an_old_log_is_drawn_without_a_limit_that_it_does_not_call_for(name):
    labels = legend(drawn(events.records(STORED / f"{name}.jsonl"))["Layer outputs"])
    assert ("0" in labels, LIMIT in labels) == (True, False)


def test_the_picture_has_each_layer_and_the_incidents(tmp_path):
    train(log := tmp_path / "run.jsonl", 6, poisoned=(3, 5))
    strip, *_, outputs, gradients, weights = drawn(events.records(log)).values()
    lines = {line.get_label(): line for line in outputs.lines}
    assert lines["0"].get_xydata().tolist() == [[0, 2], [2, 6], [4, 10]]
    assert lines["1"].get_xydata().tolist() == [[0, 4], [2, 12], [4, 20]]
    assert [line.get_xdata()[0] for line in outputs.lines[-2:]] == [3, 5]
    assert legend(strip)[0].startswith("incident: NaN")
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
    assert LIMIT in legend(axes)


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
        (json.dumps(losses(["big"])), "out.png", "'loss' is not a list of numbers"),
        (json.dumps(losses([1.0]) | {"rate": []}), "out.png", "'rate' is not as long"),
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
