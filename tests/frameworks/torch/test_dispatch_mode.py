"""The shortcuts on the path of a healthy op lose no bad value, and nothing of its finding."""

import sys

import pytest
import torch
from torch import nn

import nanguard as ng
from support import NAN

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["add_", "sub_", "mul_"])
def test_an_update_by_a_number_is_blamed_exactly_when_torch_overflows(name, dtype):
    largest = torch.finfo(dtype).max

    def program(number):
        return getattr(torch.tensor([largest, -largest, 0], dtype=dtype), name)(number)

    for number in (-1, -0.5, 0, 1.0, 1.5, -2, largest, NAN):
        assert (ng.explain(program, number) is None) == program(number).isfinite().all(), number


def test_a_small_number_with_a_large_alpha_can_overflow():
    assert ng.explain(lambda: torch.full((2,), 3e38).add_(1, alpha=3e38)).op == "add_"
    scalar = torch.ops.aten.add_.Scalar
    assert ng.explain(lambda: scalar(torch.full((2,), 3e38), 1, 3e38)).op == "add_"


@pytest.mark.parametrize("size", [4, 100_000])
def test_a_bad_tensor_that_is_scaled_down_in_place_is_shown_as_it_came(size):
    x = torch.full((size,), 8.0)
    x[1] = NAN
    finding = ng.explain(lambda: x.mul_(0.5))
    assert (finding.op, finding.output.max, finding.output.num_nan) == ("input", 8, 1)


@pytest.mark.parametrize("size", [4, 100_000])
def test_the_input_of_an_overflow_in_place_is_shown_as_it_was(size):
    x = torch.zeros(size)
    x[1:3] = torch.tensor([-2.0, 2.0**100])
    finding = ng.explain(lambda: x.mul_(2.0**30))
    (given,) = finding.inputs
    assert (finding.op, finding.code) == ("mul_", "overflow")
    assert (given.min, given.max, given.num_zero, given.num_inf) == (-2, 2.0**100, size - 2, 0)


def test_fresh_memory_is_blamed_on_the_line_and_the_step_that_allocated_it():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)

    def program():
        fresh, lines[:] = torch.empty(4), [sys._getframe().f_lineno]
        optimizer.step()
        return fresh

    lines = []
    torch.use_deterministic_algorithms(True)  # Then torch fills it with NaN.
    try:
        finding = ng.explain(program)
    finally:
        torch.use_deterministic_algorithms(False)
    assert (finding.line, finding.step) == (lines[0], 0)


def test_each_call_of_a_module_has_its_own_line_in_the_backward_pass():
    model, lines = nn.Sequential(nn.Sequential(nn.Linear(1, 1))), []
    nn.init.constant_(model[0][0].weight, 1e30)

    def program():
        x = torch.zeros(1, 1, requires_grad=True)
        y = model(x)
        z, lines[:] = model(x), [sys._getframe().f_lineno]
        (y + z * 1e30 + model(x)).sum().backward()
        return x.grad

    finding = ng.explain(program)
    assert (finding.phase, finding.module, finding.line) == ("backward", "0.0", lines[0])


def test_a_model_that_nearly_fills_the_stack_is_traced():
    def descend(levels):
        return levels and descend(levels - 1)

    class Nested(nn.Module):
        def forward(self, x):
            try:
                descend(100)
            except RecursionError:
                return x.log()
            return self(x)

    assert ng.explain(Nested(), torch.zeros(1, requires_grad=True)).code == "log-of-zero"
