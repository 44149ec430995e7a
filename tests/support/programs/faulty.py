"""Programs that really go wrong.

`# culprit` marks the line a person should be sent to (model-labelled).
"""

import threading

import numpy as np
import torch
from torch import nn

from support.programs import faulty_program


@faulty_program("backward", "sqrt", "infinite-gradient", "slope of sqrt at 0")
def sqrt_zero_distance():
    torch.manual_seed(0)
    emb = torch.nn.Linear(4, 3)
    z = emb(torch.randn(5, 4))
    sq = (z[:, None] - z[None]).square().sum(-1)
    dist = sq.sqrt()  # culprit
    loss = dist.mean()
    loss.backward()
    return emb.weight.grad


@faulty_program("backward", "log", "infinite-gradient", "0/0 in the branch where() dropped")
def where_log():
    x = torch.tensor([0.0, 0.5, 3.0], requires_grad=True)
    logs = torch.log(x)  # culprit
    y = torch.where(x > 0, logs, torch.zeros_like(x))
    y.sum().backward()
    return x.grad


@faulty_program("forward", "softmax", "masked-row", "softmax of an all -inf row")
def attention_row_fully_masked():
    torch.manual_seed(0)
    attn = torch.nn.MultiheadAttention(8, 2, batch_first=True)
    x = torch.randn(2, 3, 8)
    pad = torch.tensor([[False, False, True], [True, True, True]])
    out, _ = attn(x, x, x, key_padding_mask=pad, need_weights=True)  # culprit
    loss = out[0].square().mean()  # the empty sample is left out, so the loss is finite
    loss.backward()
    return attn.in_proj_weight.grad


@faulty_program("optimizer", "addcdiv", "epsilon-underflow", "eps rounds to 0 in fp16")
def adam_fp16_eps():
    torch.manual_seed(0)
    table = torch.nn.Embedding(6, 4).half()
    opt = torch.optim.Adam(table.parameters(), lr=1e-3)
    loss = table(torch.tensor([1, 2])).float().square().mean()
    loss.backward()
    opt.step()  # culprit
    return table.weight


@faulty_program("forward", "mm linear matmul", "overflow", "product above 65504")
def fp16_matmul_overflow():
    torch.manual_seed(0)

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up = torch.nn.Linear(8, 32, bias=False)
            self.down = torch.nn.Linear(32, 8, bias=False)
            self.norm = torch.nn.LayerNorm(8)

        def forward(self, x):
            h = self.up(x).relu()
            h = self.down(h)  # culprit
            return self.norm(x + h)

    net = torch.nn.Sequential(Block())
    torch.nn.init.constant_(net[0].down.weight, 40.0)
    with torch.no_grad():
        return net.half()((torch.randn(2, 8) * 400).half())


@faulty_program("forward", "exp", "overflow", "exp of unbounded log-variance")
def vae_exp_overflow():
    torch.manual_seed(0)
    enc = torch.nn.Linear(4, 4)
    mu, logvar = enc(torch.randn(8, 4) * 300).chunk(2, -1)
    var = logvar.exp()  # culprit
    loss = 0.5 * (mu.square() + var - logvar - 1).mean()
    loss.backward()
    return loss


@faulty_program("forward", "log", "log-of-zero", "log of an underflowed probability")
def zero_times_log_zero():
    p = torch.tensor([[150.0, 0.0, 1.0], [0.2, 0.1, 0.0]]).softmax(-1)
    logp = p.log()  # culprit
    return -(p * logp).sum(-1)


@faulty_program(
    "input", "input from_numpy lift_fresh", "bad-input", "NaN in data; mask multiply keeps it"
)
def nan_in_batch():
    torch.manual_seed(0)
    grid = np.ones((4, 3), dtype="float32")
    grid[2, 1] = np.nan
    net = torch.nn.Linear(3, 3)
    target = torch.from_numpy(grid)  # culprit
    valid = target.isfinite().float()
    err = (net(torch.randn(4, 3)) - target).square()
    loss = (err * valid).mean()
    loss.backward()
    return loss


@faulty_program("input", "empty", "uninitialised", "parameter never initialised")
def uninitialised_parameter():
    torch.manual_seed(0)
    was = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # makes fresh memory NaN every time
    try:
        weight = torch.nn.Parameter(torch.empty(4, 4))
        bias = torch.nn.Parameter(torch.empty(4))  # culprit
    finally:
        torch.use_deterministic_algorithms(was)
    torch.nn.init.xavier_uniform_(weight)
    loss = torch.nn.functional.linear(torch.randn(2, 4), weight, bias).square().mean()
    loss.backward()
    return loss


@faulty_program("forward", "ctc", "impossible-alignment", "target longer than input")
def ctc_target_too_long():
    torch.manual_seed(0)
    logits = torch.randn(3, 2, 5, requires_grad=True)
    targets = torch.tensor([[1, 2, 3, 4], [1, 2, 0, 0]])
    logp = logits.log_softmax(-1)
    loss = torch.nn.functional.ctc_loss(logp, targets, [3, 3], [4, 2])  # culprit
    loss.backward()
    return loss, logits.grad


@faulty_program("forward", "mm linear", "overflow", "one fp16 overflow stays in running stats")
def batchnorm_stats_poisoned():
    torch.manual_seed(0)
    proj, bn = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)
    opt = torch.optim.SGD([*proj.parameters(), *bn.parameters()], lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    torch.nn.init.constant_(proj.weight, 2.0)
    for size in (1.0, 3e4, 1.0):  # the scaler skips the middle step; BatchNorm does not
        x = torch.rand(8, 4) * size
        with torch.autocast("cpu", dtype=torch.float16):
            h = proj(x)  # culprit
            loss = bn(h).float().square().mean()
        opt.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
    return bn.eval()(proj(torch.rand(2, 4)))


@faulty_program("backward", "spike exp", "overflow", "exp overflow in hand-written backward")
def custom_function_backward():

    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, v):
            ctx.save_for_backward(v)
            return (v > 0).to(v.dtype)

        @staticmethod
        def backward(ctx, g):
            e = torch.exp(-30 * ctx.saved_tensors[0])
            return g * 30 * e / (1 + e).square()

    v = torch.tensor([-4.0, 0.1], requires_grad=True)
    spikes = Spike.apply(v)  # culprit
    spikes.sum().backward()
    return v.grad


@faulty_program("backward", "sqrt", "infinite-gradient", "slope of sqrt at 0, recomputed block")
def sqrt_inside_checkpoint():
    from torch.utils.checkpoint import checkpoint

    def margin(cos):
        sin = torch.sqrt(1 - cos * cos)  # culprit
        return 0.9 * cos - 0.4 * sin

    cos = torch.tensor([0.3, 1.0], requires_grad=True)
    out = checkpoint(margin, cos, use_reentrant=True)
    out.sum().backward()
    return cos.grad


@faulty_program("forward", "log", "log-of-zero", "log of a zero-width box")
def inplace_log_on_view():
    torch.manual_seed(0)
    head = torch.nn.Linear(4, 4)
    boxes = torch.tensor([[0.5, 0.5, 0.2, 0.3], [0.1, 0.9, 0.0, 0.4]])
    sizes = boxes[:, 2:]
    sizes.log_()  # culprit
    boxes[:, :2].mul_(10)  # a later, clean write into the same storage
    loss = torch.nn.functional.smooth_l1_loss(head(torch.randn(2, 4)), boxes)
    loss.backward()
    return loss


@faulty_program("forward", "std", "too-few-values", "last minibatch has one sample")
def std_of_one_sample():
    torch.manual_seed(0)
    logp = torch.randn(5, requires_grad=True)
    for adv, lp in zip(torch.randn(5).split(4), logp.split(4), strict=True):
        spread = adv.std()  # culprit
        loss = -(lp * (adv - adv.mean()) / (spread + 1e-8)).mean()
        loss.backward()
    return loss


@faulty_program("backward", "sqrt norm div", "infinite-gradient", "slope of norm at 0")
def jax_norm_at_zero():
    import jax
    import jax.numpy as jnp

    def loss(w):
        length = jnp.linalg.norm(w)  # culprit
        return length**2

    return jax.jit(jax.grad(loss))(jnp.zeros(3))


@faulty_program("optimizer forward", "div", "epsilon-underflow", "eps rounds to 0 in fp16")
def jax_adam_fp16():
    import jax
    import jax.numpy as jnp

    w = jnp.array([1.0, 2.0, 3.0], jnp.float16)
    g = jax.grad(lambda w: (w[:2] ** 2).sum())(w)
    m, v = 0.1 * g, 0.001 * g * g
    step = m / (jnp.sqrt(v) + 1e-8)  # culprit
    return w - 0.01 * step


@faulty_program("backward", "std sqrt", "infinite-gradient", "slope of std at 0")
def paddle_std_of_constant():
    import paddle

    x = paddle.ones([4])
    x.stop_gradient = False
    spread = paddle.std(x)  # culprit
    loss = spread * 2
    loss.backward()
    return x.grad


@faulty_program("forward", "exp", "overflow", "softmax without max shift")
def numpy_softmax_overflow():
    q = np.array([-200.0, 3.0, 120.0], dtype="float32")
    e = np.exp(q)  # culprit
    return e / e.sum()


@faulty_program("backward", "sqrt", "infinite-gradient")
def inplace_view_backward():
    x = torch.tensor([[0.0, 1.0, 2.0]], requires_grad=True)
    y = x * 2
    y[:, :2].sqrt_()  # culprit
    y.sum().backward()
    return x.grad


@faulty_program("forward", "log", "outside-domain")
def worker_thread():
    box = []

    def work():
        box.append(torch.tensor([-1.0]).log())  # culprit

    t = threading.Thread(target=work)
    t.start()
    t.join()
    return box[0] * 2


@faulty_program("forward", "log", "outside-domain")
def lightning_step():
    import lightning as L

    class M(L.LightningModule):
        def __init__(s):
            super().__init__()
            s.l = nn.Linear(2, 1)

        def training_step(s, b, i):
            return (-s.l(b).abs()).log().mean()  # culprit

        def configure_optimizers(s):
            return torch.optim.SGD(s.parameters(), lr=0.1)

    m = M()
    L.Trainer(
        max_steps=1,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(m, torch.utils.data.DataLoader(torch.ones(2, 2), batch_size=2))
    return m.l.weight


@faulty_program("optimizer", "addcmul", "overflow")
def adam_state_overflow_foreach():
    w = nn.Parameter(torch.ones(2))
    opt = torch.optim.Adam([w], foreach=True)
    (w * 1e25).sum().backward()
    opt.step()  # culprit
    return opt.state[w]["exp_avg_sq"]


@faulty_program("forward", "_to_copy to half", "overflow")
def cast_in_inference_mode():
    with torch.inference_mode():
        x = torch.tensor([1e6, 1.0])
        h = x.half()  # culprit
        return h.softmax(0)


@faulty_program("forward", "sqrt", "outside-domain")
def harmless_nan_shares_tensor():
    padded = torch.tensor([0.0, 2.0]) / torch.tensor([0.0, 1.0])  # slot 0 is padding
    y = (padded - 3).sqrt()  # culprit
    return y[1:].sum()


@faulty_program("forward", "exp", "overflow")
def through_python_float():
    big = torch.tensor(100.0).exp()  # culprit
    scale = big.item()
    return torch.zeros(2) * scale


@faulty_program("forward", "exp", "overflow")
def swallowed_by_argmax():
    e = torch.tensor([1.0, 100.0, 200.0]).exp()  # culprit
    return (e / e.sum()).argmax()


@faulty_program("optimizer", "norm", "overflow")
def clip_zeroes_all_grads():
    w = nn.Parameter(torch.ones(4))
    opt = torch.optim.SGD([w], lr=0.1)
    (w * 1e20).sum().backward()
    nn.utils.clip_grad_norm_([w], 1.0)  # culprit
    opt.step()
    assert not w.grad.any()
    return w


@faulty_program("backward", "sqrt", "infinite-gradient")
def scaler_skips_forever():
    w = nn.Parameter(torch.zeros(2))
    opt = torch.optim.SGD([w], lr=0.1)
    sc = torch.amp.GradScaler("cpu")
    for _ in range(30):
        opt.zero_grad()
        loss = w.square().sum().sqrt()  # culprit
        sc.scale(loss).backward()
        sc.step(opt)
        sc.update()
    assert sc.get_scale() < 1
    return w


@faulty_program("forward", "log", "outside-domain")
def compiled_aot_eager():
    def f(x):
        y = x.log()  # culprit
        return y * 2

    torch._dynamo.reset()
    return torch.compile(f, backend="aot_eager")(torch.tensor([-1.0]))


@faulty_program("backward", "sqrt", "infinite-gradient")
def sparse_gradient():
    e = nn.Embedding(3, 2, sparse=True, _weight=torch.zeros(3, 2))
    opt = torch.optim.SGD(e.parameters(), lr=0.1)
    y = e(torch.tensor([1])).sqrt()  # culprit
    y.sum().backward()
    opt.step()
    return e.weight
