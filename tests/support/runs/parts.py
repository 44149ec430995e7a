"""The models, data and losses that the runs are made of."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

DIVERGING = {}
ROUGH = []


class Run(NamedTuple):
    model: Any
    optimizer: Any
    step: Callable[[Any], torch.Tensor]
    batches: Iterable[Any]
    evaluate: Callable[[], float]


def diverging(code: str, onset: range) -> Callable:
    """``code`` is the finding's, and ``onset`` holds its ``since``."""
    return lambda build: DIVERGING.setdefault(build, (code, onset)) and build


def rough(build: Callable[[], Run]) -> Callable[[], Run]:
    ROUGH.append(build)
    return build


def supervised(model, optimizer, draw, steps, loss=F.mse_loss, scheduler=None) -> Run:
    """`draw(i)` gives batch i; `draw(-1)` gives the held-out one."""

    def step(batch):
        optimizer.zero_grad()
        value = loss(model(batch[0]), batch[1])
        value.backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
        return value.detach()

    x, y = draw(-1)
    batches = [draw(i) for i in range(steps)]
    return Run(
        model, optimizer, step, batches, torch.no_grad()(lambda: loss(model.eval()(x), y).item())
    )


def mlp(outputs=1):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, outputs)
    )


def regression(i):
    x = torch.randn(512 if i < 0 else 32, 8)
    return x, x[:, :4].sum(1, keepdim=True) + x[:, 4:5].square() + 0.3 * torch.randn(len(x), 1)


class TinyLM(nn.Module):
    def __init__(self, norm_first=True):
        super().__init__()
        self.embed, self.head = nn.Embedding(16, 32), nn.Linear(32, 16)
        self.block = nn.TransformerEncoderLayer(
            32, 2, 64, 0.0, batch_first=True, norm_first=norm_first
        )

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return self.head(self.block(self.embed(tokens), mask)).transpose(1, 2)


def counting(i):
    tokens = (
        torch.randint(1, 3, (128 if i < 0 else 8, 13)).cumsum(1) + torch.randint(16, (1,))
    ) % 16
    return tokens[:, :-1], tokens[:, 1:]


def play(run: Run, guard: Callable = lambda step: step) -> list[float]:
    step = guard(run.step)
    return [step(batch).item() for batch in run.batches]


def with_clipping(optimizer, norm):
    parameters = [each for group in optimizer.param_groups for each in group["params"]]

    def clip(*_):
        nn.utils.clip_grad_norm_(parameters, norm)

    optimizer.register_step_pre_hook(clip)
    return optimizer


def conv_net():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(96, 6)
    )


def stripes(i):
    """Noisy 6 x 6 images; the class is the row that is brighter."""
    y = torch.randint(6, (512 if i < 0 else 16,))
    return torch.randn(len(y), 1, 6, 6) + 1.2 * F.one_hot(y, 6)[:, None, :, None], y


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.head = kind(2, 16, batch_first=True), nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1])


def sums(i, length=4):
    x = torch.randn(256 if i < 0 else 16, length, 2)
    return x, x[..., :1].sum(1) + 0.2 * torch.randn(len(x), 1)


def low_rank():
    """Draws points near a three-dimensional subspace, each its own target."""
    basis = torch.randn(3, 12) / 3**0.5

    def draw(i):
        size = 512 if i < 0 else 32
        x = torch.randn(size, 3) @ basis + 0.1 * torch.randn(size, 12)
        return x, x

    return draw


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encode = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 8))
        self.decode = nn.Sequential(nn.Linear(4, 24), nn.ReLU(), nn.Linear(24, 12))

    def forward(self, x):
        mean, log_var = self.encode(x).chunk(2, 1)
        z = mean + (log_var / 2).exp() * torch.randn_like(mean) if self.training else mean
        return self.decode(z), (mean.square() + log_var.exp() - log_var - 1).sum(1).mean() / 2


def elbo(output, x):
    return (output[0] - x).square().sum(1).mean() + 0.3 * output[1]


def gaussian_nll(output, y):
    mean, log_var = output.chunk(2, 1)
    return (log_var + (y - mean).square() * (-log_var).exp()).mean() / 2


def precise(i):
    x = torch.randn(512 if i < 0 else 32, 8)
    return x, 0.25 * x[:, :4].sum(1, keepdim=True) + 0.05 * torch.randn(len(x), 1)


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items = nn.Embedding(20, 6), nn.Embedding(20, 6)
        for table in self.parameters():
            nn.init.normal_(table, std=0.3)

    def forward(self, pairs):
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)


def info_nce(views, _):
    left, right = F.normalize(views, dim=-1)
    return F.cross_entropy(left @ right.T / 0.1, torch.arange(len(left)))


def two_views(i):
    """Four features are shared; the other four are noise."""
    x = 2 * torch.randn(2, 128 if i < 0 else 32, 8)
    x[:, :, :4] = torch.randn(x.shape[1], 4) + 0.1 * x[:, :, :4]
    return x, None
