"""A log outlives a full disk, and its readers know what it lost."""

import json
import os
import threading
from pathlib import Path

import pytest
import torch

import nanguard as ng
from nanguard.cli import main
from nanguard.report import events
from nanguard.report.events import LogFile
from support import run_cli, run_python

PRELUDE = """
        import os, resource, sys, warnings, nanguard as ng
        from pathlib import Path
        from nanguard.report.events import LogFile
        sys.dont_write_bytecode = True

        def fill(room=20, path="log"):
            size = os.path.getsize(path) if os.path.exists(path) else 0
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + room, -1))

        def free():
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
"""


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(path="log"):
    text = Path(path).read_text()
    assert text.endswith("\n")
    return [json.loads(line) for line in text.splitlines()]


def kinds(path="log"):
    return [(r["type"], r["count"]) if r["type"] == "lost" else r["type"] for r in lines(path)]


def diff(capsys, a, b):
    capsys.readouterr()
    status = main(["diff", "--json", a, b])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("action", ["always", "error"])
def test_a_failed_write_is_taken_back_warned_of_once_and_counted(action):
    code = f"""
        warnings.simplefilter("{action}")
        log = LogFile(Path("log"), None)
        log.record("a")
        before = Path("log").read_bytes()
        fill()
        for _ in range(3):
            log.record("b")
            log.close()
        assert Path("log").read_bytes() == before
        free()
        log.record("c")
        log.close()
    """
    assert run_python(PRELUDE + code).stderr.count("the log could not be written") == 1
    assert kinds() == ["start", "a", ("lost", 3), "c"]


def test_the_start_is_written_once_there_is_room_and_closing_tells_of_a_loss():
    Path("log.rank2").write_text('{"version": 1, "ty')
    code = """
        log = LogFile(Path("log"), 2)
        fill(0, "log.rank2")
        log.open()
        log.record("a")
        free()
        log.close()
    """
    run_python(PRELUDE + code)
    start, lost = events.last_run("log.rank2")
    assert (start["type"], start["rank"], events.lost_in(lost)) == ("start", 2, 1)


def test_a_log_of_text_has_no_start_and_tells_of_a_loss_in_words():
    code = """
        log = LogFile(Path("log"), None, is_json=False)
        log.write("first")
        fill(2)
        log.write("second")
        free()
        log.write("third")
    """
    run_python(PRELUDE + code)
    first, loss, third = Path("log").read_text().splitlines()
    assert (first, "lost" in loss, loss[-2:], third) == ("first", True, " 1", "third")


def test_only_opening_raises_for_a_bad_path():
    os.mkdir("log")
    with pytest.raises(IsADirectoryError), ng.trace(log="log"):
        pass
    log = LogFile(Path("log"), None)
    with pytest.warns(RuntimeWarning, match="could not be written"):
        log.record("a")
    os.rmdir("log")
    log.close()
    assert kinds() == ["start", ("lost", 1)]


def test_threads_may_write_and_close_at_once():
    log = LogFile(Path("log"), None)

    def work():
        for _ in range(200):
            log.record("a")
            log.close()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert kinds() == ["start"] + ["a"] * 800


def test_a_guarded_run_goes_on_and_its_plot_tells_of_the_loss():
    code = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @ng.Guard(model, optimizer, log="log", log_every=1)
        def step():
            model(torch.ones(1)).sum().backward()
            optimizer.step()

        step()
        warnings.simplefilter("error")
        fill()
        step(), step()
        free()
        step()
    """
    run_python(PRELUDE + code)
    assert kinds() == ["start", "history", "layers", ("lost", 4), "history", "layers"]
    result = run_cli("plot", "log", "-o", "out.svg")
    assert (result.returncode, "at least 4 records were lost" in result.stderr) == (0, True)
    assert "at least 4 records were lost" in Path("out.svg").read_text()


def test_diff_trusts_nothing_from_a_loss_on_even_if_there_was_never_room_again(capsys):
    code = """
        import torch

        def trace(log, factors, full=(), room=20):
            x = torch.ones(2)
            with ng.trace(log=log):
                for number, factor in enumerate(factors):
                    fill(room, log) if number in full else free()
                    x = x * factor
            free()

        trace("whole", [2, 2, 2, 2, 2, 2])
        warnings.simplefilter("error")
        trace("gap", [2, 2, 2, 2, 2, 2], [3, 4])
        trace("hidden", [2, 2, 2, 3, 2, 2], [3, 4])
        trace("early", [3, 2, 2, 2, 2, 2], [3, 4])
        trace("end", [2, 2, 2, 2, 2, 2], [3, 4, 5], 0)
        trace("roomy end", [2, 2, 2, 2, 2, 2], [5], 60)
        trace("all", [2, 2], [0, 1], 60)
    """
    run_python(PRELUDE + code)
    assert kinds("gap") == ["start", "op", "op", ("lost", 2), ("lost", 1), "op"]
    assert kinds("end") == ["start", "op", "op", ("lost", 2)]
    assert kinds("roomy end") == ["start", *["op"] * 5, ("lost", 1)]
    for log in "gap", "hidden", "end", "roomy end", "all":
        for pair, sides in ((log, "whole"), "A"), (("whole", log), "B"), ((log, log), "AB"):
            status, data = diff(capsys, *pair)
            assert (status, data["ok"], data["differences"]) == (2, False, [])
            assert list(data["unread"]) == [f"{side}: {log}" for side in sides]
    status, data = diff(capsys, "whole", "early")
    assert (status, [each["kind"] for each in data["differences"]]) == (2, ["drift"])
    assert "at least 3 records were lost" in data["unread"]["B: early"]


def traced(log, function, x):
    with ng.trace(log=log, level="warn"):
        function(x)
    return Path(log).read_text().splitlines(keepends=True)


LOST = '{"version": 1, "type": "lost", "count": 1}\n'


def test_diff_pairs_no_op_wrongly_for_want_of_the_lost_ones(capsys):
    x = torch.ones(2)
    traced("a", lambda x: (x.sin(), x.cos(), x.tan(), (x + x).exp()), x)
    whole = traced("b", lambda x: (x.exp(), x.sin(), x.cos(), x.tan(), (x + x).exp()), x)
    assert diff(capsys, "a", "b")[0] == 0
    Path("b").write_text("".join(whole[:2]) + LOST)
    assert diff(capsys, "a", "b")[1]["differences"] == []


def test_diff_blames_no_cast_for_bad_values_that_the_other_log_may_have_lost(capsys):
    x = torch.tensor([1e5, 1])
    whole = traced("a", lambda x: (x.sin(), x.cos(), x.exp()), x)
    traced("b", lambda x: (x.sin(), x.half(), x.cos(), x.exp()), x)
    assert diff(capsys, "a", "b")[0] == 0
    Path("a").write_text("".join(whole[:3]) + LOST)
    assert diff(capsys, "a", "b")[1]["differences"] == []


@pytest.mark.parametrize("length", [1, 9, 60, -3])
@pytest.mark.parametrize("ending", ["", "\n"], ids=["trace", "guard"])
@pytest.mark.parametrize("number", [0, 2, 4])
def test_a_line_that_the_first_release_cut_short_is_a_loss(capsys, number, ending, length):
    whole = traced("whole", lambda x: x.sin().cos().tan().exp(), torch.ones(2))
    whole[number] = whole[number][:-2][:length] + ending
    Path("log").write_text("".join(whole))
    assert sum(map(events.lost_in, events.records("log"))) == 1
    status, data = diff(capsys, "whole", "log")
    assert (status, data["differences"], list(data["unread"])) == (2, [], ["B: log"])


def test_a_loss_in_an_earlier_run_does_not_touch_the_last(capsys):
    Path("log").write_text("".join(traced("log", torch.sin, torch.ones(2))) + LOST)
    traced("log", torch.sin, torch.ones(2))
    assert diff(capsys, "log", "log")[0] == 0
