import concurrent.futures

import numpy as np
import pytest
import torch

import nanguard as ng
from nanguard.devices.protocol import Buffer
from nanguard_backends.cpu import CpuBackend, _native
from support import NAN, run_python, values

needs_openmp = pytest.mark.skipif(not _native.has_openmp(), reason="built without OpenMP")


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_results_do_not_depend_on_the_thread_count(dtype):
    buffers = [Buffer.from_array(values(n, (n // 3, NAN), dtype=dtype)) for n in (3_000_001, 9)]
    first, *others = (CpuBackend(threads=count).stats(buffers) for count in (1, 2, 3, 8))
    assert others == [first] * 3


def test_flushing_subnormals_in_torch_does_not_change_results():
    array = np.full(1 << 20, 2.0**-120, np.float32)
    torch.set_flush_denormal(True)
    try:
        ng.unscale_(array, 1024.0)
    finally:
        torch.set_flush_denormal(False)
    assert (array == np.float32(2.0**-130)).all()


def test_python_threads_each_get_their_own_answer():
    def work(number):
        array = values(600_000, (number, NAN))
        return {(ng.stats(array).first_bad, ng.all_finite(array[number + 1 :])) for _ in range(30)}

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [{((n,), True)} for n in range(8)]


@needs_openmp
def test_large_tensors_use_threads_and_small_ones_do_not():
    run_python("""
        import numpy as np, nanguard as ng
        ng.all_finite(np.ones(1000))
        from nanguard_backends.cpu._native import parallel_regions
        assert parallel_regions() == 0
        ng.all_finite([np.ones(10_000) for _ in range(100)])
        assert parallel_regions() == 1
    """)


@needs_openmp
@pytest.mark.parametrize(
    "imports", ["torch, nanguard", "nanguard; nanguard.check(1); import torch"]
)
def test_one_openmp_runtime_is_shared_with_torch(imports):
    run_python(f"""
        import {imports}
        from nanguard.devices import registry
        for count in (3, 1):
            torch.set_num_threads(count)
            assert registry.require("cpu").threads() == str(count)
    """)


@pytest.mark.parametrize(
    ("parent", "child"),
    [
        ("ours()", "ours()"),
        ("ours()", "theirs()"),
        ("theirs()", "ours()"),
        ("ours()", "ours(); in_child(ours)"),
    ],
)
def test_a_forked_child_does_not_hang(parent, child):
    run_python(f"""
        import os, signal, numpy as np, torch
        big = np.ones(1 << 22, np.float32)

        def ours():
            import nanguard
            assert nanguard.stats(big).mean == 1

        def theirs():
            assert torch.from_numpy(big).mul(2).sum() == 2 * big.size

        def in_child(work):
            if not (pid := os.fork()):
                signal.alarm(30)
                work()
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0

        def child():
            {child}

        {parent}
        in_child(child)
        {parent}
    """)


def test_more_than_2_to_the_31_elements():
    # Pages that are only read all map to one page of zeros, so this takes little memory.
    array = np.zeros((1 << 31) + 1000, np.float16)
    assert ng.all_finite(array)
    array[-3] = NAN
    stats = ng.stats(array)
    assert not ng.all_finite(array)
    assert (stats.first_bad, stats.num_zero) == ((array.size - 3,), array.size - 1)
    assert ng.unscale_(array[1 :: 1 << 20], 2.0) is False
    assert ng.unscale_(array[-3 :: -(1 << 20)], 2.0) is True


@pytest.mark.parametrize("module", ["frameworks/torch/adapter.py", "cpu/__init__.py"])
def test_a_fork_during_another_threads_first_call_does_not_hang(module):
    run_python(f"""
        import os, signal, sys, threading, time, torch, nanguard as ng
        importing = threading.Event()

        def linger(event, arguments):
            if event == "exec" and getattr(arguments[0], "co_filename", "").endswith({module!r}):
                importing.set()
                time.sleep(0.5)

        sys.addaudithook(linger)
        threading.Thread(target=ng.stats, args=[torch.ones(3)]).start()
        assert importing.wait(60)
        if not (pid := os.fork()):
            signal.alarm(20)
            os._exit(ng.stats(torch.ones(3)).num_nan)
        assert os.waitpid(pid, 0)[1] == 0
    """)


def test_scanning_a_file_imports_nothing_while_a_fork_may_come(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.array([1, NAN]))
    code = """
        import sys, nanguard
        from nanguard.base import forks

        class Watcher:
            def find_spec(self, name, *_):
                if not forks._importers:
                    print(name)

        sys.meta_path.insert(0, Watcher())
        assert not nanguard.scan("a.npz").ok
    """
    assert run_python(code, cwd=tmp_path).stdout == ""
