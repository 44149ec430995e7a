"""Healthy runs that only look rough."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedulers

from .parts import (
    Recurrent,
    Run,
    TinyLM,
    conv_net,
    counting,
    gaussian_nll,
    info_nce,
    mlp,
    play,
    precise,
    regression,
    rough,
    stripes,
    sums,
    supervised,
    two_views,
    with_clipping,
)


@rough
def memorises_its_data():
    """The loss falls to nothing, so that any wobble is many deviations."""
    model = mlp(4)
    x, y = torch.randn(64, 8), torch.randint(4, (64,))

    def draw(i):
        rows = torch.randint(64, (16,))
        return x[rows], y[rows]

    return supervised(model, torch.optim.Adam(model.parameters(), 2e-2), draw, 800, F.cross_entropy)


@rough
def data_changes_half_way():
    """The loss jumps a hundredfold, and the model learns the new task."""

    def draw(i):
        x, y = regression(i)
        return x, (y if 0 <= i < 300 else 2 - y)

    model = mlp()
    return supervised(model, torch.optim.Adam(model.parameters(), 1e-2), draw, 600)


@rough
def heavy_tailed_targets():
    def draw(i):
        x, y = regression(i)
        return x, y + 0.3 * torch.distributions.StudentT(3.0).sample(y.shape)

    model = mlp()
    return supervised(model, torch.optim.Adam(model.parameters(), 3e-3), draw, 800)


@rough
def warm_restarts():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 5e-2)
    scheduler = schedulers.CosineAnnealingWarmRestarts(optimizer, 200)
    return supervised(model, optimizer, regression, 700, scheduler=scheduler)


@rough
def policy_gradient_around_zero():
    """The loss has no sign and no trend."""

    def loss(logits, best):
        policy = torch.distributions.Categorical(logits=logits)
        actions = policy.sample()
        rewards = (actions == best).float()
        return -(policy.log_prob(actions) * (rewards - rewards.mean())).mean()

    def draw(i):
        x = torch.randn(32, 8)
        return x, x[:, :4].argmax(1)

    model = mlp(4)
    return supervised(model, torch.optim.Adam(model.parameters(), 1e-2), draw, 800, loss)


@rough
def early_spike_without_warm_up():
    """RMSprop's first steps are ten times its rate, so the loss leaps before it falls."""
    model = conv_net()
    optimizer = torch.optim.RMSprop(model.parameters(), 0.04)
    return supervised(
        model, optimizer, stripes, 350, F.cross_entropy, schedulers.StepLR(optimizer, 100, 0.3)
    )


@rough
def lora_gradients_grow_at_first():
    """One factor starts at zero and the other small, so the gradient grows for tens of steps."""

    class LoRA(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(16, 16).requires_grad_(False)
            self.down, self.up = (
                nn.Parameter(0.002 * torch.randn(16, 4)),
                nn.Parameter(torch.zeros(4, 16)),
            )

        def forward(self, x):
            return self.base(x) + x @ self.down @ self.up

    torch.manual_seed(0)
    model, shift = LoRA(), torch.randn(16, 2) @ torch.randn(2, 16) / 4

    def draw(i):
        x = torch.randn(256 if i < 0 else 32, 16)
        return x, model.base(x) + x @ shift + 0.1 * torch.randn_like(x)

    return supervised(model, torch.optim.SGD([model.down, model.up], 0.02, momentum=0.9), draw, 400)


@rough
def gradient_spikes_are_clipped():
    """Every 60th batch has targets a hundred times too large, and clipping makes it harmless."""

    def draw(i):
        x, y = sums(i)
        return x, (100 * y if i % 60 == 50 else y)

    model = Recurrent(nn.LSTM)
    return supervised(
        model, with_clipping(torch.optim.Adam(model.parameters(), 1e-2), 0.5), draw, 300
    )


@rough
def curriculum_whose_loss_rises():
    """The examples grow larger and noisier faster than the model improves."""

    def draw(i):
        level = 1.0 if i < 0 else min(1.0, 0.03 * 1.01**i)
        x = 3 * level * torch.randn(512 if i < 0 else 32, 8)
        return x, x[:, :4].sum(1, keepdim=True) + level * torch.randn(len(x), 1)

    model = mlp()
    return supervised(model, torch.optim.AdamW(model.parameters(), 5e-3), draw, 450)


@rough
def value_targets_grow():
    """TD learning: the values climb from 0 to 20, and the loss jumps at each new target net."""
    online, target = mlp(), mlp().requires_grad_(False)
    optimizer = torch.optim.Adam(online.parameters(), 1e-2)

    def step(batch):
        state, following, copy = batch
        if copy:
            target.load_state_dict(online.state_dict())
        optimizer.zero_grad()
        loss = F.mse_loss(online(state), 2 + 0.1 * state[:, :1] + 0.9 * target(following))
        loss.backward()
        optimizer.step()
        return loss.detach()

    x = torch.randn(512, 8)
    batches = [(torch.randn(32, 8), torch.randn(32, 8), i % 10 == 0) for i in range(450)]
    evaluate = torch.no_grad()(lambda: F.mse_loss(online(x), 20 + 0.1 * x[:, :1]).item())
    return Run(nn.ModuleList([online, target]), optimizer, step, batches, evaluate)


@rough
def gan_losses_swing():
    """Both players step in one call. It is judged by the error in the samples' mean and spread."""
    torch.manual_seed(0)
    generator = nn.Linear(4, 2)
    critic = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
    optimizers = [
        torch.optim.Adam(generator.parameters(), 1e-2, betas=(0.5, 0.999)),
        torch.optim.Adam(critic.parameters(), 2e-2, betas=(0.5, 0.999)),
    ]
    centre = torch.tensor([2.0, -1.5])

    def step(batch):
        real, fake = batch[0], generator(batch[1])
        optimizers[1].zero_grad()
        (F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()).backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        loss = F.softplus(-critic(fake)).mean()
        loss.backward()
        optimizers[0].step()
        return loss.detach()

    @torch.no_grad()
    def evaluate():
        fake = generator(noise)
        return ((fake.mean(0) - centre).square() + (fake.std(0) - 0.5).square()).sum().item()

    noise = torch.randn(1024, 4)
    batches = [(centre + 0.5 * torch.randn(64, 2), torch.randn(64, 4)) for _ in range(400)]
    return Run([generator, critic], optimizers, step, batches, evaluate)


@rough
def backbone_unfrozen_half_way():
    """The transformer's body joins with no Adam state, and the loss and the gradient norm jump."""
    torch.manual_seed(0)
    model = TinyLM(norm_first=False).requires_grad_(False)
    model.head.requires_grad_(True)
    run = supervised(
        model, torch.optim.Adam(model.parameters(), 2e-2), counting, 240, F.cross_entropy
    )

    def step(batch):
        model.embed.requires_grad_(batch[2])
        model.block.requires_grad_(batch[2])
        return run.step(batch)

    return run._replace(
        step=step, batches=[(*batch, i >= 120) for i, batch in enumerate(run.batches)]
    )


@rough
def contrastive_rate_steps_up_tenfold():
    model = mlp(8)
    optimizer = torch.optim.SGD(model.parameters(), 3e-3, momentum=0.9, nesterov=True)
    scheduler = schedulers.ConstantLR(optimizer, 0.1, 150)
    return supervised(model, optimizer, two_views, 400, info_nce, scheduler)


@rough
def likelihood_crosses_zero_on_a_cyclic_rate():
    """The Gaussian NLL goes negative, and climbs back at each peak of the rate."""
    model = mlp(2)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    scheduler = schedulers.CyclicLR(optimizer, 5e-4, 2e-2, 60, cycle_momentum=False)
    return supervised(model, optimizer, precise, 480, gaussian_nll, scheduler)


@rough
def summed_loss_near_zero_on_uneven_batches():
    """Batches hold 1 to 256 tokens, and a rare one lifts the loss from almost nothing."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(40, 16), nn.Linear(16, 5))
    frequency = torch.arange(1.0, 41.0) ** -2.5

    def draw(i):
        tokens = torch.multinomial(
            frequency, 2048 if i < 0 else 2 ** int(torch.randint(9, ())), True
        )
        return tokens, tokens % 5

    optimizer = torch.optim.Adagrad(model.parameters(), 0.3)
    return supervised(model, optimizer, draw, 500, nn.CrossEntropyLoss(reduction="sum"))


@rough
def data_changes_in_a_run_that_began_trained():
    """Nothing in its history is as large as what the new data gives."""

    def draw(i):
        x, y = precise(i)
        return x, (y if 0 <= i < 60 else 1 - y)

    model = mlp()
    play(supervised(model, torch.optim.Adam(model.parameters(), 1e-2), precise, 300))
    return supervised(model, torch.optim.Adam(model.parameters(), 2e-3), draw, 250)
