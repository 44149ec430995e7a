import concurrent.futures
import contextlib
import copy
import gc
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
import transformers
from torch import nn, tensor
from torch.utils.checkpoint import checkpoint

import nanguard as ng
from nanguard.devices import registry
from nanguard.frameworks.torch import tracer as torch_tracer
from support import INF, NAN
from support.flags import FlagBackend

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()  # The line of the module tests.


def nested():
    model = nn.Sequential()
    model.add_module("body", nn.ModuleDict())
    model.body["linear"], model.body["root"] = nn.Linear(2, 2, bias=False), Root()
    model.forward = lambda x: model.body.root(model.body.linear(x))
    return model


def test_trace_raises_before_the_step_and_names_the_module():
    model = nested()
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model.state_dict())
    with pytest.raises(ng.NonFiniteError) as caught, ng.trace(model):  # noqa: PT012
        model(torch.zeros(1, 2)).sum().backward()
        optimizer.step()
    finding = caught.value.finding
    assert (finding.op, finding.phase, finding.module) == ("sqrt", "backward", "body.root")
    assert list(caught.value.report.bad) == ["body.linear.weight.grad"]
    torch.testing.assert_close(model.state_dict(), before)


def test_bad_gradients_with_no_optimizer_are_harm_at_the_end():
    with pytest.raises(ng.NonFiniteError, match=r"reached body\.linear\.weight\.grad"), ng.trace():  # noqa: PT012
        model = nested()
        model(torch.zeros(1, 2)).sum().backward()


def test_an_update_by_hand_that_spoils_the_weights_is_harm():
    def program(model):
        for _ in range(2):
            model(torch.zeros(1, 2)).sum().backward()
            model.body.linear.weight.data -= model.body.linear.weight.grad
            model.zero_grad()

    assert ng.explain(program, nested()).phase == "backward"


def test_a_bad_weight_is_named_as_one():
    model = nested()
    model.body.linear.weight.data[0, 0] = NAN
    finding = ng.explain(model, torch.ones(1, 2))
    assert (finding.phase, finding.module) == ("input", "body.linear")
    assert "body.linear.weight was bad before" in finding.cause


@pytest.mark.parametrize("in_place", [True, False])
def test_nan_in_a_buffer_is_harm(in_place):
    class Average(nn.Module):
        def forward(self, x):
            if in_place:
                self.mean.add_(x.mean())
            else:
                self.mean = self.mean + x.mean()

    model = Average()
    model.register_buffer("mean", torch.zeros(()))
    assert "stays in" in str(ng.explain(model, torch.ones(0)))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_fault_in_a_recomputed_forward_pass_is_a_forward_one(reentrant, marked):
    def program():
        x = tensor([100.0], requires_grad=True)
        checkpoint(lambda v: (1 / v.exp()).square(), x, use_reentrant=reentrant).backward()  # here
        return x.grad

    finding = ng.explain(program)
    assert (finding.op, finding.phase, finding.line) == ("exp", "forward", marked())


def test_the_second_derivative_and_torch_func(marked):
    def program():
        return torch.vmap(torch.func.grad(lambda x: x.abs().sqrt()))(tensor([1.0, 0.0]))  # here

    finding = ng.explain(program)
    assert (finding.op, finding.phase, finding.line) == ("sqrt", "backward", marked())


def test_complex_values():
    assert ng.explain(lambda: torch.fft.fft(tensor([0j, 1]).reciprocal())).op == "reciprocal"


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_a_scalers_skipped_steps_are_no_harm_and_count_as_steps(options):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)

    def program(last):
        for step in range(6):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.ones(2)).float().sum()
            scaler.scale(loss + tensor(last if step == 5 else 1.0).log()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    assert ng.explain(program, 1.0) is None
    assert scaler.get_scale() < 2.0**17
    scaler.update(2.0**16)
    assert ng.explain(program, 0.0).step == 5


def test_a_fused_optimizer_that_overflows_its_state_is_blamed():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.full((2,), 1e30)
    finding = ng.explain(torch.optim.Adam([weight], fused=True).step)
    assert (finding.op, finding.phase) == ("fused_adam_", "optimizer")


def test_the_forward_pass_inside_lbfgs_is_a_forward_pass():
    weight = nn.Parameter(-torch.ones(1))

    def closure():
        (loss := weight.log().sum()).backward()
        return loss

    assert ng.explain(torch.optim.LBFGS([weight]).step, closure).phase == "forward"


def test_a_pool_is_traced_during_the_block_and_not_after():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert ng.explain(lambda: pool.submit(tensor([-1.0]).log).result()).op == "log"
        assert pool.submit(torch._C._len_torch_dispatch_stack).result() == 0


@pytest.mark.parametrize(
    "crash",
    [
        lambda p: torch.multinomial(p, 1),
        lambda p: nn.functional.binary_cross_entropy(p, torch.ones(2)),
        lambda p: torch.distributions.Categorical(p, validate_args=True),
        lambda p: torch.linalg.svd(p.expand(2, 2)),
        lambda p: int(p[0]),
        ng.check,
    ],
)
def test_a_crash_on_a_bad_value_still_gives_the_finding(crash):
    assert ng.explain(lambda: crash(tensor([-1.0, 1]).sqrt())).op == "sqrt"
    with pytest.raises(ng.NonFiniteError, match="from sqrt"), ng.trace():
        crash(tensor([-1.0, 1]).sqrt())


@pytest.mark.parametrize("crash", [lambda p: p @ torch.ones(5), lambda p: {}["information"]])
def test_an_unrelated_exception_passes_through(crash):
    with pytest.raises((RuntimeError, KeyError)) as caught:
        ng.explain(lambda: crash(tensor([-1.0, 1]).sqrt()))
    assert caught.value.__cause__ is None


def test_a_finding_that_the_program_swallows_is_raised_at_the_end():
    with pytest.raises(ng.NonFiniteError), ng.trace(), contextlib.suppress(ValueError):
        tensor([-1.0]).log().argmax()


def test_traces_nest():
    with ng.trace() as outer:
        assert ng.explain(tensor([-1.0]).log).op == "log"
        assert torch.ones(1).sum() == 1
    assert outer.finding is None


def test_a_compiled_function_is_as_compiled_afterwards():
    calls = []
    compiled = torch.compile(
        lambda x: x.log() + 1, backend=lambda graph, _: lambda x: calls.append(1) or graph(x)
    )
    assert ng.explain(compiled, -torch.ones(2)).op == "log"
    compiled(torch.ones(2))
    assert len(calls) == 1


def gpt2_steps(count):
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(count):
        tokens = torch.randint(50, (2, 8))
        model(tokens, labels=tokens).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.where(tokens > 5, torch.dropout(tensor(-1.0).log(), 0.5, True), 0)
    return [*model.parameters(), torch.get_rng_state()]


def test_results_and_the_random_stream_are_unchanged():
    with ng.trace():
        traced = gpt2_steps(3)
    assert all(map(torch.equal, traced, gpt2_steps(3)))


def test_no_tensor_is_kept_alive():
    gc.collect()
    gc.disable()
    try:
        with ng.trace():
            x = tensor([-1.0, 1], requires_grad=True)
            bad = nested()(x.log() + torch.empty(2).fill_(-INF))
            alive = [weakref.ref(each) for each in (x, bad, bad.untyped_storage())]
            del x, bad
            assert [each() for each in alive] == [None] * 3
    finally:
        gc.enable()


def test_memory_does_not_grow_with_the_steps():
    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], 1e-3)

    def steps(count):
        for _ in range(count):
            scores = nn.Tanh()(weight).masked_fill(tensor([True, False, False]), -INF)
            (scores.softmax(0)[1] + tensor(-1.0).log().nan_to_num()).backward()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        sys._clear_type_cache()  # It holds up to 4096 of the names that torch's C++ asks for.
        return tracemalloc.get_traced_memory()[0]

    with ng.trace():
        steps(1)
        tracemalloc.start()
        early, late = steps(50), steps(400)
        tracemalloc.stop()
    assert late - early < 20_000


def test_every_hook_and_patch_is_gone_after_an_exception():
    def state():
        owners = (
            torch.autograd,
            torch.Tensor,
            nn.Module,
            torch.optim.Optimizer,
            torch.amp.GradScaler,
            threading.Thread,
            np.errstate,
        )
        hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
        modes = torch._C._len_torch_dispatch_stack()
        return (
            [dict(vars(each)) for each in owners],
            len(hooks),
            modes,
            [*sys.meta_path],
            np.geterr(),
            np.geterrcall(),
        )

    ng.explain(gpt2_steps, 1)
    before = state()
    with pytest.raises(KeyboardInterrupt), ng.trace():
        raise KeyboardInterrupt
    assert state() == before


def test_meta_tensors_and_loader_workers_do_not_disturb_it():
    def program():
        nn.Linear(2, 2, device="meta")(torch.ones(2, device="meta"))
        return [*torch.utils.data.DataLoader(tensor([1, NAN]), num_workers=1)][1] * 2

    assert ng.explain(program).phase == "input"


def test_with_an_overflow_flag_tensors_are_looked_at_only_when_it_is_set(monkeypatch):
    looks, look = [], torch_tracer.TorchTracer.check
    monkeypatch.setattr(
        torch_tracer.TorchTracer,
        "check",
        lambda self, call, op, result: (looks.append(op.name), look(self, call, op, result)),
    )
    x = torch.full((3,), 1e30)
    with registry.using(FlagBackend()):
        finding = ng.explain(lambda: ((x + 1) / 2 * x).neg())
    assert (finding.op, looks) == ("mul", ["mul", "neg"])


def test_a_jagged_tensor_is_traced():
    def program(value):
        rows = [torch.full((2, 4), value), torch.ones(3, 4)]
        return nn.Linear(4, 4)(torch.nested.nested_tensor(rows, layout=torch.jagged).sqrt())

    assert (ng.explain(program, 1.0), ng.explain(program, -1.0).op) == (None, "sqrt")


def test_an_infinite_weight_is_not_taken_for_a_mask():
    model = nn.Linear(2, 1, bias=False)
    model.weight.data.fill_(INF)
    assert "weight was bad before" in ng.explain(model, torch.zeros(1, 2)).cause


def test_a_path_that_says_inf_is_no_complaint():
    def program():
        best = tensor(1.0) / 0
        raise FileNotFoundError(f"/data/{best.item()}/x.pt")

    with pytest.raises(FileNotFoundError):
        ng.explain(program)


@pytest.mark.parametrize(("bad_steps", "is_harm"), [(1, False), (6, True)])
@pytest.mark.parametrize("by_hand", [True, False])
def test_skipping_the_last_steps(bad_steps, is_harm, by_hand):
    def program():
        weight = nn.Parameter(torch.ones(1))
        optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cpu")
        for value in [1.0] + [-1.0] * bad_steps:
            optimizer.zero_grad()
            scaler.scale(loss := (weight * tensor(value).log()).sum()).backward()
            if not by_hand:
                scaler.step(optimizer)
                scaler.update()
            elif loss.isfinite():
                optimizer.step()

    assert (ng.explain(program) is not None) == (is_harm and not by_hand)
