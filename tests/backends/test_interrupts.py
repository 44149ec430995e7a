"""Ctrl-C during a long call. A scan that ignored it would run for hours, into the timeout."""

import textwrap

import numpy as np
import pytest

import nanguard as ng
from nanguard.devices import registry
from nanguard_backends.reference import ReferenceBackend
from support import run_python

PRELUDE = """
import os, signal, threading, time, traceback
import numpy as np, nanguard as ng
from numpy.lib.stride_tricks import sliding_window_view

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
ng.check(np.ones(3))

def press_ctrl_c_when(ready):
    def watch():
        while not ready():
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)
    threading.Thread(target=watch, daemon=True).start()

def press_ctrl_c_once_busy():
    # Processor time, so that a loaded machine cannot make the signal come before the call.
    start = time.process_time()
    press_ctrl_c_when(lambda: time.process_time() > start + 0.5)

def where_interrupted(call, *arguments):
    press_ctrl_c_once_busy()
    try:
        call(*arguments)
    except KeyboardInterrupt as error:
        return os.path.basename(traceback.extract_tb(error.__traceback__)[-1].filename)

endless = sliding_window_view(np.ones(1 << 24, np.float32), 1 << 23)  # 256 TiB
"""


def run(code, **options):
    return run_python(PRELUDE + textwrap.dedent(code), timeout=120, **options).stdout.split()


@pytest.fixture
def huge_file(tmp_path):
    """A tebibyte of zeros that takes no room on the disk."""
    path = tmp_path / "huge.npy"
    np.lib.format.open_memmap(path, "w+", np.float32, (1 << 38,))
    yield path
    path.unlink()


@pytest.mark.parametrize("threads", ["1", "2"])
def test_one_native_call_stops_and_the_next_one_works(threads):
    code = """
        print(where_interrupted(ng.all_finite, endless))
        print(where_interrupted(ng.check, [np.broadcast_to(endless, (5, *endless.shape))]))
        print(where_interrupted(ng.stats, endless[::-1, ::3]))
        print(ng.stats(endless[:3]).num_zero, ng.stats(endless[:3]).numel)
    """
    assert run(code, NANGUARD_THREADS=threads) == [*["jobs.pxi"] * 3, "0", str(3 << 23)]


def test_a_memory_mapped_array_stops(huge_file):
    code = f"print(where_interrupted(ng.scan, [np.load({str(huge_file)!r}, mmap_mode='r')]))"
    assert run(code) == ["jobs.pxi"]


def test_the_scan_command_stops_with_status_130_and_no_verdict(huge_file):
    code = f"""
        from nanguard.cli import main
        press_ctrl_c_once_busy()
        print(main(["scan", {str(huge_file)!r}]))
    """
    assert run(code) == ["130"]


def test_a_handler_that_does_not_raise_may_call_nanguard_and_changes_no_result():
    code = """
        line, heard = np.zeros(1 << 21, np.float32), []
        line[1000] = np.nan

        def handler(*_):
            heard.append(ng.stats(line).num_nan)
            signal.setitimer(signal.ITIMER_REAL, 0.01)

        # The view grows until the call is long enough for the handler to run within it.
        signal.signal(signal.SIGALRM, handler)
        rows = 2000
        while len(heard) < 4:
            heard.clear()
            rows *= 2
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            stats = ng.stats(sliding_window_view(line, 1 << 20)[:rows])
            signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        print(*set(heard), stats.num_nan, (rows << 20) - stats.num_zero)
    """
    assert run(code) == ["1", "1001", "1001"]


# Long double is the slowest type, so it spans several chances to stop. float16 takes the shortcut.
@pytest.mark.parametrize("kind", ["1 << 23, 8, np.dtype('g').newbyteorder()", "1 << 27, 8, 'f2'"])
def test_unscaling_is_finished_before_the_interrupt_is_raised(kind):
    code = f"""
        arrays = [np.full({kind}) for _ in range(4)]
        press_ctrl_c_when(lambda: arrays[0][0] != 8)
        try:
            ng.unscale_(arrays, 4.0)
            time.sleep(100)
        except KeyboardInterrupt:
            print(*(bool((array == 2).all()) for array in arrays))
    """
    assert run(code, NANGUARD_THREADS="1") == ["True"] * 4


def test_an_interrupt_between_tensors_says_that_some_are_unscaled():
    class Interrupted(ReferenceBackend):
        def unscale(self, sources, targets, scale):
            super().unscale(sources[:1], targets[:1], scale)
            raise KeyboardInterrupt

    arrays = [np.full(1, 8.0), np.full(1, 8.0)]
    with registry.using(Interrupted()), pytest.raises(KeyboardInterrupt, match="discard them"):
        ng.unscale_(arrays, 4.0)
    assert sorted(array.item() for array in arrays) == [2, 8]
