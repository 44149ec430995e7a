import json
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn, tensor

import nanguard as ng
from support import INF, run_cli


class Log(nn.Module):
    def forward(self, x):
        return x.log()


MODEL = nn.Sequential(nn.Identity(), nn.Sequential(Log()))


def faulty():
    return MODEL(tensor([-1.0])) * 2


def masked():
    return torch.ones(2).masked_fill(tensor([True, False]), -INF).softmax(0)


def training(bad_step):
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], 0.1)
    for step in range(4):
        (weight + tensor(float(step != bad_step)).log()).sum().backward()
        optimizer.step()


def test_stop_at_first_stops_at_harmless_values_too():
    assert ng.explain(masked) is None
    assert ng.explain(masked, stop_at_first=True).op == "masked_fill"
    assert ng.explain(faulty, stop_at_first=True, only_ops="mul").op == "mul"


@pytest.mark.parametrize(
    ("option", "silences", "does_not"),
    [
        ("skip_ops", " Sqrt, aten::LOG ,", "log1p"),
        ("only_ops", ["sqrt"], ["sqrt", "log"]),
        ("skip_phases", "Forward,", "backward, loss"),
        ("skip_tensors", "log:1.0", "log:2,mul:1.0"),
    ],
)
@pytest.mark.parametrize("stop_at_first", [True, False])
def test_filters_as_arguments_and_variables(option, silences, does_not, stop_at_first, monkeypatch):
    assert ng.explain(faulty, stop_at_first=stop_at_first, **{option: silences}) is None
    monkeypatch.setenv(f"NANGUARD_{option.upper()}", "".join(silences))
    assert ng.explain(faulty, stop_at_first=stop_at_first) is None
    assert ng.explain(faulty, stop_at_first=stop_at_first, **{option: does_not}).module == "1.0"


@pytest.mark.parametrize(
    ("steps", "found"), [(2, True), ("1-2", True), ("2-", True), ([0, 3], False), (range(2), False)]
)
def test_steps(steps, found):
    finding = ng.explain(training, 2, steps=steps)
    assert (finding and finding.step) == (2 if found else None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip_phases": "optimise"}, "input, forward, backward, optimizer"),
        ({"skip_tensors": "log"}, "op:name"),
        ({"skip_tensors": "a:b:c"}, "op:name"),
        ({"level": "loud"}, "raise"),
        ({"steps": "3-1"}, "10-20"),
        ({"steps": -1}, "10-20"),
        ({"stop_at_first": "maybe"}, "true"),
        ({"skip_ops": 3}, "names"),
        ({"skip_op": "log"}, "skip_ops"),
        ({"model": print}, "explain"),
    ],
)
def test_a_bad_option_is_refused_before_the_program_runs(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ng.explain(pytest.fail, **options)


def test_warn_prints_each_culprit_once_and_goes_on(caplog):
    with ng.trace(level="warn") as running:
        for _ in range(3):
            training(1)
    assert (running.finding.op, len(caplog.records)) == ("log", 1)


def test_overflow_lists_the_ops_that_would_not_survive_float16_and_all_lists_every_one(caplog):
    x = tensor([300.0])
    for level, ops in [("overflow", ["mul"]), ("all", ["mul", "sqrt"])]:
        caplog.clear()
        assert ng.explain(lambda: (x * x).sqrt(), level=level) is None
        assert [message.split()[1] for message in caplog.messages] == ops
        assert "max 90000" in caplog.messages[0]


def test_the_log_is_appended_to_with_a_file_for_each_rank(tmp_path, monkeypatch):
    path = tmp_path / "trace.jsonl"
    path.write_text('{"cut short')
    ng.explain(faulty, log=path)
    records = [json.loads(line) for line in path.read_text().splitlines()[1:]]
    assert {record["version"] for record in records} == {1}
    assert [r.get("op", r["type"]) for r in records] == ["start", "input", "log", "mul", "finding"]
    assert (records[2]["module"], records[2]["outputs"][0]["num_nan"]) == ("1.0", 1)
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert ng.explain(faulty, log=path).rank == 3
    assert (tmp_path / "trace.rank3.jsonl").exists()


def test_the_log_is_whole_when_the_process_is_killed(tmp_path):
    code = "import os, torch, nanguard\nwith nanguard.trace(log='t'):\n"
    code += "    torch.ones(1).exp()\n    os.kill(os.getpid(), 9)"
    assert (
        subprocess.run([sys.executable, "-I", "-c", code], cwd=tmp_path).returncode
        == -signal.SIGKILL
    )
    assert json.loads((tmp_path / "t").read_text().splitlines()[-1])["op"] == "exp"


@pytest.mark.parametrize(
    ("variable", "silences", "does_not"),
    [
        ("SKIP_OP", "elementwise_div,log", "log_grad"),
        ("SKIP_ROLE", "forward", "backward,optimize,rpc,dist,lrsched,loss,default"),
        ("SKIP_VAR", "log:1.0", "log:fc"),
    ],
)
def test_paddles_variables_count_when_ours_are_unset(variable, silences, does_not, monkeypatch):
    monkeypatch.setenv(f"PADDLE_INF_NAN_{variable}", does_not)
    assert ng.explain(faulty)
    monkeypatch.setenv(f"PADDLE_INF_NAN_{variable}", silences)
    assert ng.explain(faulty) is None
    assert ng.explain(faulty, skip_ops="x", skip_phases="input", skip_tensors="x:y")


def test_paddles_loss_role_and_level(monkeypatch, caplog):
    def empty_loss():
        return nn.functional.mse_loss(torch.ones(0), torch.ones(0))

    monkeypatch.setenv("FLAGS_check_nan_inf_level", "1")
    assert ng.explain(empty_loss)
    assert "mse_loss" in caplog.text
    monkeypatch.setenv("PADDLE_INF_NAN_SKIP_ROLE", "loss")
    assert ng.explain(empty_loss) is None


def test_paddles_own_reader_accepts_the_paddle_format(tmp_path, monkeypatch, caplog):
    from paddle.amp.accuracy_compare import parse_log

    monkeypatch.setenv("NANGUARD_FORMAT", "paddle")
    x = tensor([0.0, 1, 4])
    ng.explain(lambda: MODEL(x.sqrt()), log=tmp_path / "worker.log", level="warn")
    (root, log), _ = parse_log(str(tmp_path), "worker.log")
    assert (root.op_type, root.dtype, root.numel, root.max_value, root.num_zero) == (
        "sqrt",
        "fp32",
        3,
        2,
        1,
    )
    assert (log.tensor_name, log.has_inf, log.has_nan) == ("1.0.output", 1, 0)
    assert caplog.messages[0].startswith("[PRECISION] [ERROR] in [device=cpu, op=log, ")


SCRIPTS = {
    "torch": "import torch\nx = torch.zeros(1, requires_grad=True)\nx.sqrt().backward()",
    "jax": "import jax\nimport sys\ngrads = jax.grad(jax.numpy.sqrt)(0.0)",
    "paddle": "import paddle\nx = paddle.to_tensor(0.0, stop_gradient=False)\nx.sqrt().backward()",
    "numpy": "import numpy as np\nimport sys\nloss = np.sqrt(-np.ones(1))",
}


@pytest.mark.parametrize("framework", SCRIPTS)
def test_run_attaches_to_each_framework_as_it_is_imported(tmp_path, framework):
    (tmp_path / "train.py").write_text(SCRIPTS[framework])
    result = run_cli("run", "train.py", cwd=tmp_path)
    assert (result.returncode, "from sqrt" in result.stdout, "train.py:3" in result.stdout) == (
        1,
        True,
        True,
    )


@pytest.mark.parametrize("how", [["train.py"], ["-m", "train"]])
def test_run_passes_on_arguments_and_the_scripts_own_status(tmp_path, how):
    (tmp_path / "beside.py").write_text("")
    (tmp_path / "train.py").write_text(
        "import sys, beside\nprint(__name__, *sys.argv[1:])\nsys.exit(7)"
    )
    result = run_cli("run", "--level", "warn", *how, "--level", "-m", "x", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (7, "__main__ --level -m x\n")


@pytest.mark.parametrize("arguments", ["gone.py", "-m gone", "", "--skip-phases late train.py"])
def test_run_refuses_what_it_cannot_run(tmp_path, arguments):
    (tmp_path / "train.py").write_text("print('ran')")
    result = run_cli("run", *arguments.split(), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")


def test_steps_that_never_come_are_not_taken_for_clean():
    with pytest.warns(RuntimeWarning, match="nothing was traced"):
        ng.explain(faulty, steps="1-")


def test_run_ends_with_a_pool_left_open_and_judges_a_script_that_exits(tmp_path):
    lines = [
        "import concurrent.futures as c, sys, numpy as np",
        "pools = c.ProcessPoolExecutor(1), c.ThreadPoolExecutor(1, 'loader')",
        "loss = np.log([pool.submit(int).result() for pool in pools])",
        "sys.exit(0)",
    ]
    (tmp_path / "train.py").write_text("\n".join(lines))
    result = run_cli("run", "train.py", cwd=tmp_path, timeout=60)
    assert (result.returncode, "from log" in result.stdout) == (1, True)
