"""Operators that only a GPU has. Elsewhere, plain ops stand in for their kernels."""

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional as F

import nanguard as ng
from support import INF, NAN

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("error:nanguard", "ignore:.*overriding")


@pytest.fixture
def provide(device):
    if device == "cuda":
        pytest.skip("the stand-ins would replace its kernels")
    with torch.library._scoped_library("aten", "IMPL") as library:
        key = "CPU" if device == "cpu" else "PrivateUse1"
        yield lambda name, kernel: library.impl(name, kernel, key)


@pytest.fixture(params=[INF, NAN], ids=["padded with Inf", "not all written"])
def attend(request, provide):
    def forward(q, k, v, *_, **__):
        scores = q @ k.mT
        padded = F.pad(scores.logsumexp(-1), (0, -q.shape[2] % 32), value=request.param)
        return scores.softmax(-1) @ v, padded, *torch.zeros(2, dtype=torch.int64)

    def backward(gradient, q, k, v, *_, **__):
        weights = (q @ k.mT).softmax(-1)
        return torch.zeros_like(q), torch.zeros_like(k), weights.mT @ gradient, None

    provide("_scaled_dot_product_efficient_attention", forward)
    provide("_scaled_dot_product_efficient_attention_backward", backward)
    return lambda q, k, v: aten._scaled_dot_product_efficient_attention(q, k, v, None, True)


def heads(device, value=0.0):
    return torch.full((1, 2, 10, 8), value, device=device, requires_grad=True)


def test_attentions_padding_is_not_blamed(device, attend):
    x = heads(device)
    with ng.trace(stop_at_first=True) as trace:
        attend(x, x, x)[0].sum().backward()
    assert trace.first_origin is None


def test_it_does_not_hide_an_overflow_in_the_backward_pass(device, attend):
    q, k, v = heads(device, 1.0), heads(device), heads(device)
    k.data[:, :, 0] = 5.0  # Every query attends to this key, whose value gets all the gradients.

    def program():
        out = attend(q, k, v)[0]
        out.backward(torch.full_like(out, 3e38))
        return v.grad

    finding = ng.explain(program)
    assert (finding.op, finding.phase) == ("scaled_dot_product_efficient_attention", "backward")
    assert (finding.code, finding.candidates, len(finding.chain)) == ("overflow", (), 2)


@pytest.mark.parametrize("pick", [lambda out, _: out, lambda _, sums: sums[..., :10] * 2])
def test_a_real_nan_keeps_its_origin_in_both_results(device, attend, pick):
    x = heads(device, -1.0)
    finding = ng.explain(lambda: pick(*attend(x.log(), x, x)[:2]))
    assert (finding.op, finding.candidates) == ("log", ())


def test_attention_that_overflows_is_blamed(device, attend):
    x = heads(device, 1e30)
    finding = ng.explain(lambda: attend(x, x, x)[0])
    assert (finding.op, finding.code) == ("scaled_dot_product_efficient_attention", "overflow")


def test_ctcs_table_is_not_blamed(device):
    scores = torch.zeros(5, 1, 3, device=device, requires_grad=True)
    targets = torch.tensor([[1, 2]], device=device)
    with ng.trace(stop_at_first=True):
        F.ctc_loss(scores.log_softmax(-1), targets, [5], [2]).backward()


def test_miopens_running_statistics(device, provide):
    def kernel(x, weight, bias, mean, var, training, momentum, epsilon):
        return aten.native_batch_norm(x, weight, bias, mean, var, training, momentum, epsilon)

    provide("miopen_batch_norm", kernel)
    bn, x = nn.BatchNorm1d(1).to(device), torch.tensor([[1.0], [-1.0]], device=device)

    def program():
        statistics = bn.running_mean, bn.running_var
        torch.miopen_batch_norm(x.log(), bn.weight, bn.bias, *statistics, True, 0.1, 1e-5)

    finding = ng.explain(program, model=bn)
    assert (finding.op, finding.chain[-1].what) == ("log", "stays in running_mean")


@pytest.fixture
def sync_batch_norm():
    """On the CPU, with one rank, since gloo cannot send from the simulated device."""

    def gather(x, means, inverses, mean, var, momentum, epsilon, counts):
        mean.lerp_(means.mean(0), momentum)
        var.lerp_(inverses.mean(0) ** -2, momentum)
        return means.mean(0), inverses.mean(0)

    def run(bn, x):
        state = bn.weight, bn.bias, bn.running_mean, bn.running_var
        nn.modules._functions.SyncBatchNorm.apply(x, *state, 1e-5, 0.1, distributed.group.WORLD, 1)

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("batch_norm_stats", lambda x, _: (x.mean(0), x.var(0).rsqrt()), "CPU")
        library.impl("batch_norm_gather_stats_with_counts", gather, "CPU")
        library.impl("batch_norm_elemt", lambda x, w, b, mean, s, _: (x - mean) * s, "CPU")
        yield run
    distributed.destroy_process_group()


def test_sync_batch_norms_running_statistics(sync_batch_norm):
    bn, x = nn.BatchNorm1d(1), torch.tensor([[1.0], [-1.0]])
    assert ng.explain(sync_batch_norm, bn, x) is None
    finding = ng.explain(lambda: sync_batch_norm(bn, x.log()), model=bn)
    assert (finding.op, finding.chain[-1].what) == ("log", "stays in running_mean")


@pytest.mark.skipif(not hasattr(aten, "_fused_rms_norm"), reason="this torch has no such op")
def test_rms_norm_spreads_a_nan_over_its_row_without_being_blamed(device, provide):
    def kernel(x, shape, weight, epsilon):
        inverse = (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        return x * inverse, inverse

    provide("_fused_rms_norm", kernel)
    x = torch.tensor([[1.0, 2.0, 3.0], [1.0, 0.0, -1.0]], device=device)
    finding = ng.explain(lambda: aten._fused_rms_norm(x.sqrt(), [3], None, 1e-6)[0])
    assert (finding.op, finding.candidates) == ("sqrt", ())

    finding = ng.explain(lambda: aten._fused_rms_norm(x * 0, [3], None, 0.0)[0])
    assert finding.op == "fused_rms_norm"
    assert "the result and its neighbours" in finding.values


def test_ctc_loss_is_explained_where_it_arrives_whole():
    scores, targets = torch.zeros(2, 1, 4), torch.tensor([[1, 2, 3]])
    with torch.inference_mode():
        finding = ng.explain(lambda: F.ctc_loss(scores.log_softmax(-1), targets, [2], [3]))
    assert finding.code == "impossible-alignment"
