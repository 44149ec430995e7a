"""How gpu_check.sh runs and reports a step, on small test files that go wrong on purpose."""

import importlib.util
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
spec = importlib.util.spec_from_file_location("gpu_check", SCRIPTS / "gpu_check.py")
check = sys.modules["gpu_check"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(check)


@pytest.fixture
def run(tmp_path):
    for folder in ("site", "run"):
        (tmp_path / folder).mkdir()
    shutil.copy(SCRIPTS / "gpu_journal.py", tmp_path / "site")

    def run(source, seconds=60, **options):
        (tmp_path / "run/test_it.py").write_text(textwrap.dedent(source))
        step = check.Step("step", seconds, **{"tests": ["test_it.py"], **options})
        return check.Runner(tmp_path, tmp_path).run(step)

    return run


def test_a_hang_a_crash_and_a_lost_device_each_cost_one_test(run):
    result = run(
        """
        import os, sys, time, types

        def test_hang(): time.sleep(60)
        def test_crash(): os._exit(9)
        def test_assert():
            def synchronize(): raise RuntimeError("device-side assert")
            cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
            sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
        def test_after_them(): assert "torch" not in sys.modules
        """,
        test_seconds=2,
    )
    heading, *details = result.text.splitlines()
    assert not result.passed
    assert "3 failed, 1 passed" in heading
    assert [line.split(":")[0].strip() for line in details] == [
        "test_hang",
        "test_crash",
        "test_assert",
    ]


def test_a_step_is_stopped_at_its_limit(run):
    result = run("import time; time.sleep(60)", seconds=0.5)
    assert not result.passed
    assert "stopped at the step's limit" in result.text


def test_failures_are_brief_on_the_terminal_and_whole_in_the_log(run, tmp_path):
    result = run(
        """
        import pytest

        @pytest.mark.parametrize("n", range(30))
        def test_it(n): raise ValueError(f"{n} {'long ' * 100}end {n}")
        """
    )
    assert "30 failed" in result.text
    assert len(result.text) * (len(check.SIDE_BY_SIDE) + 1) < 7500
    assert "long end 29" in (tmp_path / "step.log").read_text()


def test_a_step_passes_only_if_a_test_does(run):
    assert run("def test_it(): pass").passed
    assert not run("import pytest\ndef test_it(): pytest.skip()").passed
    assert "No module named 'absent'" in run("import absent").text


def test_a_sanitizers_error_fails_tests_that_pass(run):
    says = "========= COMPUTE-SANITIZER\n========= Invalid __global__ read of size 4"
    launcher = ["sh", "-c", '"$@"; echo "$SAYS"; exit 1', "sh"]
    result = run("def test_it(): pass", launcher=launcher, environment={"SAYS": says})
    assert not result.passed
    assert result.text.splitlines()[1:] == ["    Invalid __global__ read of size 4"]


def test_every_file_is_run_on_the_gpu_and_new_ones_on_both_routes(run, tmp_path, monkeypatch):
    monkeypatch.setenv("WITHOUT_BACKEND", "1")
    (folder := tmp_path / "run/tests/gpu").mkdir(parents=True)
    names = [path.name for path in Path(__file__).parent.glob("test_*.py")]
    for name in *names, "test_new.py":
        (folder / name).write_text(
            "from os import environ as e\n"
            f"def test_it(): print('ran {name}', e['DEVICE'], e['WITHOUT_BACKEND'] == '1')"
        )
    logs = ""
    for step in check.SIDE_BY_SIDE:
        if not step.launcher:
            assert run("", tests=step.tests, environment=step.environment).passed
            logs += (tmp_path / "step.log").read_text()
    assert [name for name in names if f"ran {name} cuda False" not in logs] == []
    assert [logs.count(f"ran test_new.py cuda {hidden}") for hidden in (False, True)] == [1, 1]


def test_a_missed_target_is_shown_and_fails_nothing(run):
    table = "print('| a | MISSED |'); print('| b | met    |')"
    result = run(table, tests=(), command=[sys.executable, "test_it.py"])
    assert result.passed
    assert result.text.endswith("targets missed: 1")


def test_the_limits_add_up_to_under_ten_minutes():
    longest = max(step.seconds for step in check.SIDE_BY_SIDE)
    assert check.BUILD.seconds + longest + check.BENCHMARK.seconds < 570
