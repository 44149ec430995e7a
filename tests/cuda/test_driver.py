"""Tickets, contexts, graph capture and errors, with the CPU standing in for a GPU."""

import gc
import weakref

import numpy as np
import pytest

import nanguard as ng
from nanguard.base.errors import BackendError
from nanguard.devices import registry, self_checks
from nanguard.devices.protocol import Buffer
from nanguard.devices.verdicts import parts_of
from support import INF, NAN

pytestmark = pytest.mark.filterwarnings("error")


def buffer_of(array):
    layout = f"cuda:{array.number}", array.dtype, array.values.shape
    return Buffer.on_device(array, *layout, address=array.data.ptr, stream=array.stream)


def ticket_for(gpu, value, **place):
    """Its array is kept: the stand-in's memory, unlike torch's, is not reused in stream order."""
    vars(gpu).setdefault("kept", []).append(x := gpu.array(np.float32([1, value]), **place))
    (ticket,) = parts_of(ng.unscale_(x, 2.0))
    return ticket


@pytest.mark.parametrize(("value", "expected"), [(1, 0), (NAN, 1), (-INF, 1)])
def test_a_verdict_is_written_on_the_device_with_no_wait(gpu, value, expected):
    ticket, flags = ticket_for(gpu, value, device=1, stream=7), gpu.array(np.int32([9] * 3), 1, 7)
    gpu.waits = 0
    assert ticket.write_to(buffer_of(flags[1:2]))
    assert (gpu.waits, flags.values.tolist()) == (0, [9, 9, 9])
    assert flags.get().tolist() == [9, expected, 9]
    assert bool(ticket) == expected


def test_a_verdict_outlives_its_ticket_until_it_has_been_written(gpu):
    ticket, flag = ticket_for(gpu, NAN, stream=7), gpu.array(np.int32([9]), stream=7)
    assert ticket.write_to(buffer_of(flag))
    assert ticket
    assert not ticket_for(gpu, 1, stream=8)  # It would take the same table, if that were free.
    assert flag.get().tolist() == [1]


def test_a_verdict_that_is_left_on_the_device_lets_go_of_its_tensors(gpu):
    x, flag = gpu.array(np.float32([1])), gpu.array(np.int32([9]))
    alive, ticket = weakref.ref(x), registry.backend_for("cuda").find_nonfinite([buffer_of(x)])
    del x
    assert alive() is not None
    assert next(parts_of(ticket)).write_to(buffer_of(flag))
    assert alive() is None


def test_a_flag_lives_until_it_has_been_written(gpu):
    flag = gpu.array(np.int32([9]))
    alive = weakref.ref(flag)
    assert ticket_for(gpu, NAN).write_to(buffer_of(flag))
    del flag
    gc.collect()
    assert alive().get().tolist() == [1]
    assert not ticket_for(gpu, 1)
    assert alive() is None


@pytest.mark.parametrize(
    ("values", "place"),
    [
        (np.int32([9]), {"stream": 7}),
        (np.int32([9]), {"device": 1}),
        (np.float32([9]), {}),
        (np.int32([9, 9]), {}),
    ],
    ids=["stream", "device", "float", "two"],
)
def test_a_flag_that_cannot_be_written_in_order_is_left_alone(gpu, values, place):
    ticket, flag = ticket_for(gpu, NAN), gpu.array(values, **place)
    assert not ticket.write_to(buffer_of(flag))
    assert ticket
    assert flag.get()[0] == 9


def test_a_verdict_that_is_on_the_host_already_is_not_written(gpu):
    assert (ticket := ticket_for(gpu, NAN))
    assert not ticket.write_to(buffer_of(gpu.array(np.int32([9]))))


@pytest.mark.parametrize("stream", [0, 7])
def test_no_context_is_made_on_the_current_gpu_for_work_on_another(gpu, stream):
    x, flag = (gpu.array(each, 1, stream) for each in (np.float32([8, NAN]), np.int32([9])))
    assert not ng.all_finite(x)
    assert "[nan]" in str(ng.scan(x))
    assert ng.unscale(x, 2.0)[1]
    assert ticket_for(gpu, 1, device=1, stream=stream).write_to(buffer_of(flag))
    assert ng.unscale_(x, gpu.array([2.0], 1, stream))
    assert ng.stats(x).max == 4
    gc.collect()
    assert (gpu.contexts, gpu.device) == ({1}, 0)


CALLS = {
    "all_finite": ng.all_finite,
    "stats": ng.stats,
    "unscale_": lambda x: ng.unscale_(x, 2.0),
    "unscale": lambda x: ng.unscale(x, 2.0),
}


@pytest.mark.parametrize("is_first_use", [True, False])
@pytest.mark.parametrize("call", CALLS)
def test_a_call_in_a_graph_capture_is_refused_and_turns_nothing_off(gpu, call, is_first_use):
    x = gpu.array(np.float32([8, NAN]), stream=7)
    assert is_first_use or not ng.all_finite(x)
    gpu.capturing.add(7)
    gpu.launches, gpu.waits = [], 0
    for _ in range(3):
        with pytest.raises(BackendError, match="CUDA graph is being captured"):
            CALLS[call](x)
    assert (gpu.launches, gpu.waits) == ([], 0)
    gpu.capturing.clear()
    assert ng.unscale_(x, 2.0)
    assert (x.get()[0], gpu.launches[-1]) == (4, ("unscale_float32", 0, 7))


def test_a_verdict_is_not_written_in_a_graph_capture(gpu):
    ticket = ticket_for(gpu, NAN, stream=7)
    gpu.capturing.add(7)
    with pytest.raises(BackendError, match="CUDA graph"):
        ticket.write_to(buffer_of(gpu.array(np.int32([9]), stream=7)))


def test_an_error_that_lasts_is_tried_ever_more_rarely_until_it_passes(gpu, monkeypatch):
    now, tries, x = [0], [], gpu.array([NAN])

    def full(*_):
        tries.append(now[0])
        raise MemoryError

    monkeypatch.setattr(self_checks, "monotonic", lambda: now[0])
    with monkeypatch.context() as patch:
        patch.setattr("cupy.empty", full)
        with pytest.warns(RuntimeWarning, match="MemoryError"):
            assert not ng.all_finite(x)
        for now[0] in range(20):
            assert not ng.all_finite(x)
    assert (tries, gpu.launches) == ([0, 0, 1, 3, 7, 15], [])
    now[0] = 31
    assert not ng.all_finite(x)
    assert gpu.launches


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_call_that_fails_half_queued_does_not_spoil_the_next(gpu, monkeypatch, error):
    def no_download(dst, src, size, kind, stream):
        if kind == 2:
            raise error
        gpu.memcpy(dst, src, size, kind, stream)

    first, second = gpu.array(np.float32([8])), gpu.array(np.float32([8]))
    assert ng.all_finite(first)
    with monkeypatch.context() as patch:
        patch.setattr("cupy.cuda.runtime.memcpyAsync", no_download)
        with pytest.raises(error):
            ng.unscale_(first, 2.0)
    gc.collect()
    assert not ng.unscale_(second, 2.0)
    assert (first.get()[0], second.get()[0]) == (4, 4)
