"""The shortcut reads torch's tensors through C, and must never touch memory that was freed."""

import threading

import pytest
import torch

import nanguard as ng
from nanguard.frameworks.torch import native
from nanguard.tensors import fast_path as shortcuts
from support import run_python

writes = pytest.mark.skipif(native.exchange_capsule() is None, reason="this torch is too old")
both_ways = pytest.mark.parametrize("size", [8, 1 << 20], ids=["with the GIL", "without"])


def test_torchs_c_interfaces_are_found():
    """Without them the answers are the same, and only slower."""
    assert (native.exchange() is None) == (native.exchange_capsule() is None)


@writes
@both_ways
def test_a_tensor_whose_data_is_replaced_while_the_others_are_gathered(size):
    first, second = torch.ones(size), torch.ones(2)

    class Replacing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if args[0] is second:
                first.data = torch.full((size,), 6.0)
            return function(*args, **kwargs or {})

    with Replacing():
        found = shortcuts.unscale_([first, second], 2.0)
    assert (found, first.unique().tolist(), second.tolist()) == (None, [6], [1, 1])


@writes
@both_ways
def test_another_thread_may_replace_the_data_at_any_time(size):
    tensors, done = [torch.ones(size) for _ in range(3)], threading.Event()

    def replace():
        while not done.is_set():
            for tensor in tensors:
                tensor.data = torch.ones(size)

    (thread := threading.Thread(target=replace)).start()
    try:
        answers = {
            (shortcuts.all_finite(tensors), shortcuts.unscale_(tensors, 1)) for _ in range(60)
        }
    finally:
        done.set()
        thread.join()
    assert (True, False) in answers
    assert all(finite is not False and not found for finite, found in answers)


def test_a_large_storage_is_held_against_another_threads_set():
    """With this setting glibc unmaps what is freed, so that to read it would crash."""
    code = """
        import threading, torch, nanguard as ng
        tensor, done = torch.ones(200_000), threading.Event()

        def replace():
            for _ in range(1500):
                tensor.set_(torch.ones(200_000))
            done.set()

        assert ng.all_finite(tensor)
        threading.Thread(target=replace).start()
        while not done.is_set():
            assert ng.all_finite(tensor)
    """
    run_python(code, MALLOC_MMAP_THRESHOLD_="131072")


@both_ways
@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("lost", [1, None], ids=["one byte", "all"])
def test_a_storage_that_has_shrunk_is_refused(size, start, lost):
    whole, other = torch.ones(size), torch.ones(2)
    view = whole[start:]
    whole.untyped_storage().resize_(4 * size - lost if lost else 0)
    for call in ng.all_finite, lambda x: ng.unscale_(x, 2.0):
        with pytest.raises(TypeError, match="storage has been freed"):
            call([other, view])
    assert (other.tolist(), other._version) == ([1, 1], 0)
