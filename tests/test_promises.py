"""What later versions must keep: the public interface, and the ability to open what users stored.

A line of ``interface.txt`` may be added, or gain an optional argument. No other change is allowed.
The files in ``stored`` are never changed; a new version of a format gets a new file.
"""

import argparse
import importlib
import inspect
import json
from pathlib import Path

import pytest
import torch

import nanguard as ng
from nanguard import cli
from nanguard.auditing import result as audit_result
from nanguard.report import events, finding
from nanguard.report.render import plot
from nanguard.torch import GradScaler, MasterWeights
from nanguard.tracing import Trace
from support import run_cli

HERE = Path(__file__).parent
STORED = HERE / "stored"
MODULES = ["", ".torch", ".lightning", ".transformers", ".testing"]
RETURNED = [
    Trace,
    finding.Event,
    audit_result.Audit,
    audit_result.LoaderAudit,
    audit_result.Headroom,
]
MADE_ONLY_BY_US = ["Finding", "Incident", "Report", *(cls.__name__ for cls in RETURNED)]


def signature(function):
    whole = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in whole.parameters.values()]
    return str(whole.replace(parameters=bare, return_annotation=whole.empty))


def members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("nanguard")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    # A trainer's hooks are the trainer's to call, and to change.
    for name in sorted(n for n in names if not n.startswith(("_", "on_train", "on_s", "on_e"))):
        value = getattr(cls, name, None)
        is_method = inspect.isfunction(value) or inspect.ismethod(value)
        yield name + (signature(value) if is_method else "")


def lines_of(name, value):
    is_made = callable(value) and name.rpartition(".")[2] not in MADE_ONLY_BY_US
    yield name + (signature(value) if is_made else "")
    if isinstance(value, type):
        yield from (f"{name}.{member}" for member in members(value))


def interface():
    for suffix in MODULES:
        module = importlib.import_module(f"nanguard{suffix}")
        for name in sorted(module.__all__):
            yield from lines_of(f"{module.__name__}.{name}", getattr(module, name))
    for cls in RETURNED:
        yield from lines_of(cls.__name__, cls)
    for name, command in cli._COMMANDS.items():
        command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        yield f"$ nanguard {name}"
        for action in parser._actions:
            flags = " ".join(action.option_strings) or action.dest.upper()
            takes = "" if action.nargs == 0 else f" <{action.nargs or 1}>"
            yield f"$ nanguard {name} {flags}{takes}"


def test_the_interface_is_the_one_that_is_listed():
    assert list(interface()) == (HERE / "interface.txt").read_text().splitlines()


def test_the_reference_page_names_all_of_it():
    page = (HERE.parent / "docs" / "reference.md").read_text()
    names = [n for s in MODULES for n in importlib.import_module(f"nanguard{s}").__all__]
    flags = [word for line in interface() for word in line.split() if word.startswith("--")]
    assert [name for name in (*names, *flags) if name not in page] == []


@pytest.mark.parametrize(
    ("name", "cls"), [("report-1", ng.Report), ("series-1", ng.Report), ("finding-1", ng.Finding)]
)
def test_json_opens_whole(name, cls):
    text = (STORED / f"{name}.json").read_text()
    stored, again = json.loads(text), json.loads(cls.from_json(text).to_json())
    assert {key: again[key] for key in stored} == stored


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("loss-scaler-1", ng.LossScaler),
        ("grad-scaler", lambda: GradScaler("cpu")),
        ("guard-1", ng.Guard),
    ],
)
def test_a_state_opens_whole(name, make):
    stored, owner = json.loads((STORED / f"{name}.json").read_text()), make()
    owner.load_state_dict(stored)
    assert {key: owner.state_dict()[key] for key in stored} == stored


def test_master_weights_open():
    model = torch.nn.Linear(2, 1, bias=False).half()
    optimizer = MasterWeights(torch.optim.SGD(model.parameters(), momentum=0.5))
    optimizer.load_state_dict(torch.load(STORED / "master-weights-1.pt"))
    (master,) = optimizer.param_groups[0]["params"]
    assert master.tolist() == [[1 - 2**-13, 1 - 2**-12]]
    assert optimizer.state[master]["momentum_buffer"].tolist() == [[1, 2]]


def test_a_dump_opens():
    incident = ng.Incident.load(STORED / "incident-1")
    assert (incident.step, incident.finding.op, list(incident.report.bad)) == (1, "log", ["loss"])
    assert (incident.args[0]["x"].tolist(), incident.kwargs) == ([1, 2], {"sign": -1.0})
    incident.restore_random_state()
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(7))


def test_logs_open():
    for name, incident in ("guard-log-1", 1), ("trace-log-1", 0):
        curves = plot.Curves.read(events.records(STORED / f"{name}.jsonl"))
        assert (curves.panels["outputs"]["0"][0], list(curves.incidents)) == (3, [incident])
    result = run_cli("diff", "--json", *[STORED / "trace-log-1.jsonl"] * 2)
    assert (result.returncode, json.loads(result.stdout)["compared"] > 0) == (0, True)


def test_what_is_only_written_keeps_its_keys():
    audit = ng.audit(lambda x: {"loss": x.sum()}, [torch.ones(2)], verbose=False)
    assert json.loads((STORED / "audit-1.json").read_text()) == json.loads(audit.to_json())
    result = run_cli("diff", "--json", "trace-log-1.jsonl", "trace-log-1.jsonl", cwd=STORED)
    assert (
        json.loads((STORED / "diff-1.json").read_text()).keys() <= json.loads(result.stdout).keys()
    )
