"""Kernels that write through a pointer, as those of Triton and of extensions do."""

import contextlib
import gc
import sys
import types
import weakref

import pytest
import torch
from torch import nn

import nanguard as ng
from support import INF, NAN

pytestmark = pytest.mark.filterwarnings("error:nanguard")


def write(function, out, *inputs):
    """It fills ``out`` where no dispatch mode can see."""
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        out.data.copy_(function(*inputs))


@contextlib.contextmanager
def fresh_memory_is_nan():
    was = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was)


@pytest.fixture(autouse=True, params=[contextlib.nullcontext, fresh_memory_is_nan])
def memory(request):
    """With the second, a kernel's NaN lands on the same NaN, as in a block that is used again."""
    with request.param():
        yield


def extension(function, *inputs):
    out = torch.empty_like(inputs[0])
    write(function, out, *inputs)
    return out


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.empty_like(x)
        write(torch.sqrt, y, x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        (y,) = ctx.saved_tensors
        result = torch.empty_like(y)
        write(lambda: gradient / (2 * y), result)
        return result


def values(device, *numbers):
    return torch.tensor(numbers, device=device)


def ops(finding):
    return [each.op for each in (finding, *finding.candidates)]


@pytest.mark.parametrize("kernel", [Root.apply, lambda x: extension(torch.abs, x)])
@pytest.mark.parametrize("size", [1, 50_000])
def test_a_kernel_inherits_its_inputs_origin_and_stays_a_candidate(device, kernel, size):
    x = torch.cat([torch.ones(size, device=device), values(device, -1.0)])
    finding = ng.explain(lambda: kernel(x.log()).sum())
    assert (finding.op, finding.code) == ("log", "outside-domain")
    assert ops(finding)[1:] in (["Root"], ["extension"])


def test_a_kernel_that_makes_the_first_bad_value_is_named_as_a_guess(device):
    model = nn.Sequential(nn.Identity(), nn.Identity())
    model[1].forward = Root.apply
    finding = ng.explain(model, values(device, 4.0, -1.0))
    assert (finding.op, finding.phase, finding.module) == ("Root", "forward", "1")
    assert (finding.file, finding.source) == (__file__, "y = torch.empty_like(x)")
    assert (finding.code, finding.output.first_bad) == ("untraced", (1,))
    assert "probably" in finding.cause
    assert ops(finding) == ["Root", "empty_like"]


def test_the_first_of_two_kernels_is_named_after_its_result_is_freed(device):
    x = values(device, 4.0, -1.0)
    assert ng.explain(lambda: extension(torch.abs, Root.apply(x)) + 1).op == "Root"


def test_a_backward_kernel_whose_result_no_op_reads(device, marked):
    x = values(device, 4.0, 0.0).requires_grad_()
    with pytest.raises(ng.NonFiniteError) as caught, ng.trace():
        Root.apply(x).sum().backward()  # here
    finding = caught.value.finding
    assert (finding.op, finding.phase, finding.line) == ("Root", "backward", marked())


def test_bad_data_or_weights_that_only_a_kernel_reads(device):
    class Scale(nn.Module):
        def forward(self, x):
            y = torch.empty_like(x)
            write(torch.mul, y, x, self.weight)
            return y

    model = Scale()
    model.weight = nn.Parameter(values(device, 1.0, 2.0))
    assert ng.explain(model, values(device, NAN, 1.0)).code == "bad-input"
    model.weight.data[1] = NAN
    assert ng.explain(model, values(device, 1.0, 1.0)).code == "bad-weights"


def test_an_input_that_is_computed_after_the_allocation(device):
    def fused(x):
        y = torch.empty_like(x)
        write(torch.abs, y, x.log())
        return y

    assert ng.explain(fused, values(device, 1.0, -1.0)).op == "log"


def test_a_bad_value_elsewhere_is_not_taken_for_an_input(device):
    x = values(device, 4.0, -1.0)
    assert ng.explain(lambda: (x.log(), Root.apply(x))[1]).op == "Root"


@pytest.mark.parametrize("use", [torch.neg, torch.neg_, lambda y: y[:1].zero_() + y])
def test_whatever_op_uses_it_first(device, use):
    assert ng.explain(lambda: use(Root.apply(values(device, 4.0, -1.0)))).op == "Root"


@pytest.mark.parametrize("use", [torch.neg, torch.neg_, lambda y: y[:1].zero_() + y])
def test_memory_that_nothing_wrote_is_uninitialised_even_beside_a_bad_input(device, use):
    class Forgetful(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with fresh_memory_is_nan():
                return torch.empty_like(x)

    finding = ng.explain(lambda: use(Forgetful.apply(values(device, 4.0, -1.0).log())))
    assert (finding.op, finding.code) == ("empty_like", "uninitialised")


def test_a_healthy_kernel_is_no_finding_and_keeps_nothing_alive():
    gc.disable()
    try:
        with ng.trace(stop_at_first=True):
            x = torch.tensor([4.0, 9.0])
            y, scratch = Root.apply(x), torch.empty(3)
            assert (y + 1).tolist() == [3, 4]
            alive = [weakref.ref(each) for each in (x, y, scratch.untyped_storage())]
            del x, y, scratch
            assert [each() for each in alive] == [None] * 3
    finally:
        gc.enable()


def test_a_programs_own_copy_of_its_variables_is_left_alone(device):
    def program(x):
        variables = locals()
        torch.empty_like(x + 1)
        return variables["x"]

    assert ng.explain(program, values(device, 1.0)) is None


def test_a_mask_does_not_excuse_a_kernels_overflow(device):
    x, mask = values(device, 100.0, 1.0), values(device, 0.0, -INF)
    assert ng.explain(extension, lambda x, mask: (x + mask).exp(), x, mask).op == "extension"


def test_a_registered_op_that_is_given_fresh_memory(device):
    def program(x):
        torch.ops.kernels.root(y := torch.empty_like(x), x)
        return y

    with torch.library._scoped_library("kernels", "DEF") as library:
        library.define("root(Tensor(a!) result, Tensor x) -> ()")
        library.impl("root", lambda y, x: write(root, y, x), "CompositeExplicitAutograd")
        assert ng.explain(program, values(device, 4.0, -1.0)).op == "root"
        assert ng.explain(lambda: program(values(device, 4.0, -1.0).log())).op == "log"


@pytest.fixture
def jit(monkeypatch):
    """As ``triton.jit``, of a function that takes its output first."""

    class KernelInterface:
        def __init__(self, fn):
            self.fn = fn

        def __getitem__(self, grid):
            return lambda out, *inputs, **_: write(self.fn, out, *inputs)

    ng.explain(torch.zeros, 1)  # torch's compiler is imported now, and must not see this.
    module = types.SimpleNamespace(KernelInterface=KernelInterface)
    monkeypatch.setitem(sys.modules, "triton", module)
    return KernelInterface


def root(x):
    return x.sqrt()


@pytest.mark.parametrize("target", [torch.zeros_like, torch.empty_like, lambda x: x])
def test_a_launch_is_one_op(device, jit, target, marked):
    def program(x):
        jit(root)[(1,)](y := target(x), x, BLOCK=2)  # here
        return y + 1

    finding = ng.explain(program, values(device, 4.0, -1.0))
    assert (finding.op, finding.line, finding.code) == ("root", marked(), "untraced")
    assert (finding.inputs[-1].min, finding.output.first_bad) == (-1, (1,))
    if target is not torch.empty_like:  # There, the NaN may have been in the memory already.
        assert ("Its inputs were finite" in finding.cause, finding.candidates) == (True, ())
    assert ng.explain(lambda x: program(x.log()), values(device, 4.0, -1.0)).op == "log"
    assert ng.explain(program, values(device, 4.0, 1.0), stop_at_first=True) is None


def test_a_launch_that_cures_a_tensor_clears_its_origin(device, jit):
    def program(x):
        y = x.log()
        jit(torch.nan_to_num)[(1,)](y, y)
        jit(root)[(1,)](y, x)
        return y

    assert ng.explain(program, values(device, 4.0, -1.0)).op == "root"


def test_garbage_that_a_launch_is_given_is_not_blamed_for_certain(device, jit):
    def program(x):
        with fresh_memory_is_nan():
            scratch = torch.empty_like(x)
        jit(lambda x, _: x.sqrt())[(1,)](y := torch.zeros_like(x), x, scratch)
        return y

    assert ops(ng.explain(program, values(device, 4.0, -1.0))) == ["empty_like", "<lambda>"]


def test_a_healthy_launch_waits_twice(device, sim, jit):
    x, y = values(device, 4.0, 1.0), values(device, 0.0, 0.0)
    ng.explain(x.exp)
    with ng.trace(), sim.measuring() as traffic:
        jit(root)[(1,)](y, x)
    assert traffic.reads == 2


def test_a_launch_is_not_excused_by_what_its_output_held_before(device, jit):
    def program(out):
        jit(root)[(1,)](out, values(device, 4.0, -1.0))
        return out

    assert ng.explain(lambda: program(values(device, -1.0, 1.0).log())).op == "root"
    finding = ng.explain(lambda: program(torch.full((2,), NAN, device=device)))
    assert {each.op for each in (finding, *finding.candidates)} == {"full", "root"}
    assert "is assumed to have passed through root" in str(finding)


def test_allocating_leaves_a_functions_own_locals_alone():
    def build(width=8):
        settings = locals()
        width //= 2
        return settings, torch.empty(width).zero_()

    with ng.trace():
        assert build()[0] == {"width": 8}


def test_allocating_leaves_tensors_free_to_be_swapped():
    with ng.trace():
        one, other = torch.ones(3), torch.empty(3)
        torch.utils.swap_tensors(one, other)
    assert other.tolist() == [1, 1, 1]


def test_allocating_beside_modules_that_are_not_ready_leaves_no_gap():
    class Early(nn.Module):
        def __init__(self):
            lazy, first = nn.LazyLinear(2), torch.empty(2).zero_()
            super().__init__()
            self.lazy, self.weight = lazy, nn.Parameter(first + torch.empty(2).zero_())

        def parameters(self):
            raise AssertionError("the tracer ran the program's code")

    assert ng.explain(lambda: Early().weight) is None
