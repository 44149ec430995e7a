"""An op that would assert on a GPU is checked first, and gives the finding of the CPU's error."""

import pytest
import torch
from torch.nn import functional as F

import nanguard as ng
from support import NAN
from support.findings import what_it_says

aten = torch.ops.aten


def ones(like, *shape):
    return torch.ones(shape, device=like.device)


ON_FLOATS = {
    "binary_cross_entropy": lambda p: F.binary_cross_entropy(p, ones(p, 2)),
    "its target": lambda p: F.binary_cross_entropy(ones(p, 2) / 2, p),
    "multinomial": lambda p: torch.multinomial(p, 3, replacement=True),
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda p: ones(p, 2).bernoulli_(p),
    "bernoulli with out": lambda p: torch.bernoulli(p, out=ones(p, 2)),
    "poisson": torch.poisson,
    "normal": lambda p: torch.normal(0.0, p),
    "an assertion": lambda p: torch._assert_async(p.isfinite().all(), "it is not finite"),
}
ON_INDICES = {
    "index": lambda p: ones(p, 4)[p.long()],
    "shifted": lambda p: ones(p, 4, 4)[:, (p.floor().long() + 1).flip(0)],
    "index_put": lambda p: ones(p, 4).index_put_((p.long(),), ones(p, 2)),
    "gather": lambda p: ones(p, 4).gather(0, p.long()),
    "copied": lambda p: ones(p, 4).index_select(0, ones(p, 2).long().copy_(p)),
    "embedding": lambda p: F.embedding(p.long(), ones(p, 4, 2)),
    "cross_entropy": lambda p: F.cross_entropy(ones(p, 2, 4), p.long()),
    "one_hot": lambda p: F.one_hot(p.long(), 4),
}
USES = ON_FLOATS | ON_INDICES


@pytest.fixture
def asserted(sim):
    """The ops that a GPU would have been stopped by."""
    checking = {aten.binary_cross_entropy, aten.multinomial, aten.bernoulli_, aten.poisson}
    checking |= {aten.bernoulli, aten.normal}
    indexing = {aten.index, aten._index_put_impl_, aten.gather, aten.index_select}
    indexing |= {aten.nll_loss_forward, aten.scatter_}
    found = []

    def check(op, args):
        packet = op.overloadpacket
        if packet is aten._assert_async and not args[0].cpu():
            found.append(op)
        if packet in checking or packet in indexing:
            with torch._C._DisableTorchDispatch():
                given = args[1:] if packet is aten.bernoulli_ else args
                for each in filter(torch.is_tensor, torch.utils._pytree.tree_leaves(given)):
                    values = each.cpu().double()
                    if (values.isnan() if packet in checking else values.abs() > 1e9).any():
                        found.append(op)

    sim.before_op.append(check)
    yield found
    sim.before_op.remove(check)


def program(use, device, first=-1.0):
    x = torch.tensor([first, 1.0], device=device)
    return lambda: USES[use](x.sqrt())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("use", USES)
def test_the_origin_is_named(device, use, mode):
    finding = ng.explain(mode()(program(use, device)))
    assert (finding.op, finding.code) == ("sqrt", "outside-domain")
    assert ng.explain(mode()(program(use, device, 0.25))) is None


@pytest.mark.parametrize("level", ["raise", "warn"])
@pytest.mark.parametrize("use", USES)
def test_the_op_never_reaches_the_device(device, asserted, use, level):
    findings = [ng.explain(program(use, each), level=level) for each in ("cpu", device)]
    assert asserted == []
    assert what_it_says(findings[0]) == what_it_says(findings[1]) is not None


@pytest.mark.parametrize("use", [use for use in USES if use != "one_hot"])
def test_untraced_it_does_reach_the_device(asserted, use):
    with pytest.raises((RuntimeError, IndexError)):
        program(use, "sim")()
    assert asserted


def test_a_label_that_came_in_as_nan_is_bad_input(device):
    labels = torch.tensor([1.0, NAN], device=device)
    finding = ng.explain(ON_INDICES["cross_entropy"], labels)
    assert finding.code == "bad-input"
    assert "out of range as an index" in finding.chain[-1].what


def test_a_cast_that_is_clamped_or_never_an_index_is_no_harm(device):
    def program():
        bins = torch.tensor([-1.0, 1.0], device=device).sqrt().long()
        return bins.sum(), ones(bins, 4)[bins.clamp(0, 3)]

    assert ng.explain(program) is None


def test_an_index_that_is_wrong_by_itself_is_not_put_down_to_a_cast():
    def program():
        bins = torch.tensor([-1.0, 1.0]).sqrt().long().clamp(0, 3)
        return torch.ones(4)[bins + 5]

    with pytest.raises(IndexError):
        ng.explain(program)


def test_a_tensor_that_only_gives_the_shape_may_be_bad(device):
    nan = torch.full((2,), NAN, device=device)
    assert ng.explain(lambda: (torch.bernoulli(nan, 0.5), nan.clone().bernoulli_())) is None


def test_a_program_that_handles_the_error_goes_on(device):
    def program():
        try:
            return torch.bernoulli(torch.tensor([-1.0], device=device).sqrt())
        except RuntimeError:
            return None

    assert ng.explain(program) is None


def test_a_guards_replay_is_kept_from_the_assert_too(device, asserted):
    model = torch.nn.Linear(2, 2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard, calls = ng.Guard(model, optimizer, on_nonfinite="skip"), []

    @guard
    def step(x):
        calls.append(p := model(x.log()).sigmoid())
        loss = p.sum() if len(calls) == 1 else F.binary_cross_entropy(p, ones(p, 2))
        loss.backward()
        optimizer.step()

    step(-torch.ones(2, device=device))
    assert (guard.incidents[0].finding.op, len(calls), asserted) == ("log", 2, [])


def test_a_cast_that_was_clamped_is_not_blamed_for_another_error_of_one_hot():
    def program():
        F.one_hot(torch.tensor([1.0, 0.0]).log().long().clamp(0, 4), 5)
        F.one_hot(torch.tensor([0, 7]), 3)

    with pytest.raises(RuntimeError, match="Class values"):
        ng.explain(program)


def test_an_op_that_can_take_such_an_index_is_run(device):
    library = torch.library.Library("clamping", "FRAGMENT")
    library.define("take(Tensor x, Tensor index) -> Tensor")
    library.impl("take", lambda x, index: x[index.clamp(0, 1)], "CompositeExplicitAutograd")

    def program(labels):
        index = labels.long()
        missing = torch.tensor(NAN).long().item() or -100
        loss = F.cross_entropy(ones(labels, 2, 3), index, ignore_index=missing)
        return loss, torch.ops.clamping.take(ones(labels, 2), index)

    assert ng.explain(program, torch.tensor([1.0, NAN], device=device)) is None
    library._destroy()
