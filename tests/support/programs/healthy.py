"""Correct programs that may hold Inf or NaN on the way. Any finding in them is a false alarm."""

import numpy as np
import torch
from torch import nn

from support.programs import healthy_program


def _train(model, loss):
    opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    return [loss, *model.parameters()]


@healthy_program
def causal_mask():
    torch.manual_seed(0)
    qkv = torch.nn.Linear(8, 24)
    q, k, v = qkv(torch.randn(2, 4, 8)).chunk(3, -1)
    scores = q @ k.mT + torch.full((4, 4), float("-inf")).triu(1)
    return _train(qkv, (scores.softmax(-1) @ v).square().mean())


@healthy_program
def encoder_padding_mask():
    torch.manual_seed(0)
    enc = torch.nn.TransformerEncoder(
        torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
    )
    x, pad = torch.randn(2, 4, 8), torch.tensor([[False] * 4, [False, False, True, True]])
    out = _train(enc, enc(x, src_key_padding_mask=pad).square().mean())
    with torch.no_grad():
        return [*out, enc.eval()(x, src_key_padding_mask=pad)]  # nested-tensor fast path


@healthy_program
def hf_gpt2_train_and_sample():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    m = GPT2LMHeadModel(
        GPT2Config(
            vocab_size=32,
            n_positions=16,
            n_embd=8,
            n_layer=1,
            n_head=2,
            bos_token_id=1,
            eos_token_id=1,
        )
    )
    ids, keep = torch.randint(2, 32, (2, 5)), torch.tensor([[1] * 5, [0, 0, 1, 1, 1]])
    out = _train(m, m(ids, attention_mask=keep, labels=ids).loss)
    sampled = m.eval().generate(
        ids, attention_mask=keep, do_sample=True, top_k=4, max_new_tokens=2, pad_token_id=0
    )
    return [*out, sampled]


@healthy_program
def empty_then_init():
    torch.manual_seed(0)
    was = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # fresh memory is NaN
    try:
        net, cache = torch.nn.Linear(4, 4), torch.empty(6, 4)
    finally:
        torch.use_deterministic_algorithms(was)
    cache[:3] = torch.randn(3, 4)  # the other half is never written or read
    return _train(net, net(cache[:3]).square().mean())


@healthy_program
def nanmean_impute():
    torch.manual_seed(0)
    x = torch.tensor([[1.0, float("nan")], [3.0, 4.0], [float("nan"), 6.0]])
    x = torch.where(x.isnan(), x.nanmean(0), x)
    net = torch.nn.Linear(2, 1)
    return _train(net, net(x).square().mean())


@healthy_program
def where_forward_only():
    p = torch.tensor([0.0, 0.25, 0.75])
    return -torch.where(p > 0, p * p.log(), 0.0).sum()


@healthy_program
def gradscaler_overflow():
    torch.manual_seed(0)
    net = torch.nn.Linear(4, 1)
    opt = torch.optim.Adam(net.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for _ in range(10):
        opt.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = net(torch.randn(4, 4)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(opt)
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        scaler.step(opt)
        scaler.update()
    assert scaler.get_scale() < 2.0**20  # some steps skipped
    assert opt.state  # and some taken
    return [loss, *net.parameters()]


@healthy_program
def ctc_zero_infinity():
    torch.manual_seed(0)
    net = torch.nn.Linear(4, 5)
    logp = net(torch.randn(3, 2, 4)).log_softmax(-1)
    targets = torch.tensor([[1, 2, 3, 4], [1, 2, 0, 0]])
    return _train(
        net, torch.nn.functional.ctc_loss(logp, targets, [3, 3], [4, 2], zero_infinity=True)
    )


@healthy_program
def jax_masked_attention():
    import jax
    import jax.numpy as jnp

    def loss(x):
        scores = jnp.where(jnp.tril(jnp.ones((3, 3), bool)), x @ x.T, -jnp.inf)
        p = jax.nn.softmax(scores)
        q = jax.lax.stop_gradient(p)
        return (p @ x).sum() - jnp.where(q > 0, q * jnp.log(q), 0.0).sum()

    return jax.value_and_grad(loss)(jnp.arange(6.0).reshape(3, 2) / 6)


@healthy_program
def paddle_masked_softmax():
    import paddle

    paddle.seed(0)
    x = paddle.randn([3, 3])
    x.stop_gradient = False
    p = paddle.nn.functional.softmax(x + paddle.triu(paddle.full([3, 3], float("-inf")), 1))
    loss = (p * p).sum()
    loss.backward()
    return loss, x.grad


@healthy_program
def numpy_missing_data():
    table = np.array([[1.0, np.nan, 0.0], [3.0, 4.0, 0.0], [np.nan, 6.0, 0.0]])
    z = (table - np.nanmean(table, 0)) / np.nanstd(table, 0)
    return np.nan_to_num(z)


@healthy_program
def returns_masked_logits():
    return torch.randn(4).masked_fill(torch.tensor([True, False, False, False]), float("-inf"))


@healthy_program
def skips_bad_batch_by_hand():
    w = nn.Parameter(torch.ones(2))
    opt = torch.optim.SGD([w], lr=0.1)
    for d in (0.0, 1.0):
        opt.zero_grad()
        (w / d).sum().backward()
        if nn.utils.clip_grad_norm_([w], 1.0).isfinite():
            opt.step()
    return w


MASKED = nn.Linear(3, 3)
MASKED.register_buffer("mask", torch.full((3, 3), float("-inf")).triu(1))


@healthy_program
def mask_buffer_built_beforehand():
    return (MASKED(torch.randn(3, 3)) + MASKED.mask).softmax(-1)


@healthy_program
def func_vmap_grad():
    return torch.func.vmap(torch.func.grad(lambda x: x.square().sum()))(torch.randn(3, 2))


@healthy_program
def float8_cast():
    return torch.randn(4).to(torch.float8_e4m3fn).float()
