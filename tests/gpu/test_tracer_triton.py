"""Triton itself, where it is installed: compiled on a GPU, and elsewhere in its interpreter."""

import importlib.util
import os

import pytest
import torch

from support import run

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="it needs Triton")

PROGRAM = """
import sys, torch, triton, triton.language as tl, nanguard as ng

@triton.heuristics({"BLOCK": lambda arguments: 4})
@triton.jit
def root_kernel(source, target, count, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.store(target + places, tl.sqrt(tl.load(source + places, places < count)), places < count)

def root(x):
    y = torch.empty_like(x)
    root_kernel[(1,)](x, y, len(x))
    return y + 1

x = torch.tensor([4.0, 9.0, -1.0], device=sys.argv[1])
made, passed_on = ng.explain(root, x), ng.explain(lambda: root(x.log()))
print(made.op, made.line, made.code, passed_on.op, ng.explain(root, x.abs()))
"""


def test_a_kernel_is_one_op(tmp_path):
    on_gpu = torch.cuda.is_available() and os.environ.get("DEVICE") != "sim"
    (script := tmp_path / "kernel.py").write_text(PROGRAM)
    result = run(script, "cuda" if on_gpu else "cpu", TRITON_INTERPRET=str(int(not on_gpu)))
    assert result.stdout.split() == ["root_kernel", "12", "untraced", "log", "None"], result.stderr
