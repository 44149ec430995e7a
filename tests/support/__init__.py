"""Expected values worked out by NumPy in float64, and ways to run a fresh interpreter."""

import concurrent.futures
import os
import subprocess
import sys
import textwrap
import types

import numpy as np
import pytest

from nanguard.testing.expected import as_float64, assert_same_values, assert_stats, unscaled

__all__ = ["as_float64", "assert_same_values", "assert_stats", "unscaled"]

NAN, INF = float("nan"), float("inf")


def values(shape, *bad, dtype=np.float32):
    """Seeded normal values, with each ``(index, value)`` of ``bad`` put in."""
    array = np.random.default_rng(0).standard_normal(shape)
    array = np.asarray(array).astype(dtype)
    for index, value in bad:
        array[index] = value
    return array


def import_nnx():
    """Flax uses private names of JAX too, and its latest release may not import with JAX's."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def import_bitsandbytes():
    """With `kernels` in reach, importing it would fetch code from the Hugging Face hub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)
        return pytest.importorskip("bitsandbytes")


def enabled_paddle_scaler(monkeypatch, **options):
    """Paddle turns its scaler off on a CPU, where the scaler's operators run all the same."""
    from paddle.amp import GradScaler, grad_scaler

    place = types.SimpleNamespace(is_gpu_place=lambda: True)
    with monkeypatch.context() as patch:
        patch.setattr(
            grad_scaler, "_dygraph_tracer", lambda: types.SimpleNamespace(_expected_place=place)
        )
        scaler = GradScaler(**options)
    scaler._scale = scaler._scale.reshape([])  # Paddle prints float() of it, which NumPy refuses.
    monkeypatch.setattr(grad_scaler.amp_global_state(), "amp_dtype", "float16")
    assert scaler.is_enable()
    return scaler


def run(*arguments, cwd=None, timeout=240, **environment):
    return subprocess.run(
        [sys.executable, "-I", *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        timeout=timeout,
        env={**os.environ, **environment},
    )


def run_python(code, **options):
    """The result of a program that must succeed."""
    result = run("-c", textwrap.dedent(code), **options)
    assert result.returncode == 0, result.stderr
    return result


def run_cli(*arguments, **options):
    result = run("-m", "nanguard", *arguments, **options)
    assert "Traceback" not in result.stderr
    assert "internal error" not in result.stderr
    return result


def run_two_ranks(script, *arguments):
    """The results of a script that must succeed, given its rank, on loopback."""

    def one_rank(rank):
        return run(script, rank, *arguments, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(one_rank, range(2)))
    assert [result.returncode for result in results] == [0, 0], "".join(r.stderr for r in results)
    return results
