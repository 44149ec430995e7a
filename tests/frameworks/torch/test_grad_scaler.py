import pickle

import lightning
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import nanguard as ng
from nanguard.torch import GradScaler

KINDS = (GradScaler, torch.amp.GradScaler)


def train(kind, fused, clip):
    """Two optimizers, a sparse gradient and accumulation. The scale grows until it overflows."""
    torch.manual_seed(0)
    table, body = (
        nn.Embedding(9, 8, sparse=True),
        nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)),
    )
    optimizers = (
        torch.optim.SGD(table.parameters(), 0.05),
        torch.optim.Adam(body.parameters(), fused=fused),
    )
    scaler, scales = kind("cpu", 3000.0, 1.9, 0.6, growth_interval=5), []
    for _ in range(300):
        for _ in range(2):
            with torch.autocast("cpu", torch.float16):
                loss = (
                    (body(table(torch.randint(9, (4,)))).float() - torch.randn(4, 1))
                    .square()
                    .mean()
                )
            scaler.scale(loss).backward()
        if clip:
            scaler.unscale_(optimizers[1])
            nn.utils.clip_grad_norm_(body.parameters(), 1.0)
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        scales.append(scaler.get_scale())
    return scales, [*table.parameters(), *body.parameters()]


@pytest.mark.parametrize(("fused", "clip"), [(False, True), (True, False), (True, True)])
def test_300_steps_give_torchs_scales_and_weights_bit_for_bit(fused, clip):
    (scales, weights), (expected_scales, expected) = (train(kind, fused, clip) for kind in KINDS)
    assert scales == expected_scales
    assert sum(map(float.__gt__, scales, scales[1:])) > 10
    assert all(map(torch.equal, weights, expected))


def prepared(kind, gradient=1.0, dtype=torch.float32, fused=False, **options):
    model = nn.Linear(1, 1, bias=False, dtype=dtype)
    scaler, optimizer = kind("cpu", **options), torch.optim.Adam(model.parameters(), fused=fused)
    scaler.scale(torch.ones(()))
    model.weight.grad = None if gradient is None else torch.full((1, 1), gradient, dtype=dtype)
    return model, scaler, optimizer


@pytest.mark.parametrize(
    "misuse",
    [
        lambda s, o: (s.unscale_(o), s.unscale_(o)),
        lambda s, o: (s.step(o), s.step(o)),
        lambda s, o: (s.step(o), s.unscale_(o)),
        lambda s, o: s.step(o, closure=print),
        lambda s, o: s.update(),
        lambda s, o: (o.zero_grad(), s.step(o)),
        lambda s, o: s.load_state_dict({}),
    ],
)
def test_misuse_gets_torchs_error(misuse):
    errors = []
    for kind in KINDS:
        with pytest.raises((RuntimeError, AssertionError)) as caught:
            misuse(*prepared(kind)[1:])
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("order", [1, -1])
def test_each_loads_the_others_state(order):
    source, target = KINDS[::order]
    state, scaler = (
        prepared(source, init_scale=8.0, growth_interval=7)[1].state_dict(),
        target("cpu"),
    )
    scaler.load_state_dict(state)
    assert pickle.loads(pickle.dumps(scaler)).state_dict() == state


def test_a_bad_state_changes_nothing():
    scaler = GradScaler("cpu")
    before = scaler.state_dict()
    for state in (
        {"scale": 2.0},
        {**before, "scale": 2.0, "_growth_tracker": None},
        {**before, "version": 2},
    ):
        with pytest.raises(ValueError, match="not a GradScaler's state"):
            scaler.load_state_dict(state)
    assert scaler.state_dict() == before


@pytest.mark.parametrize("fused", [True, False])
def test_an_overflow_made_by_the_unscale_skips_the_step(fused):
    model, scaler, optimizer = prepared(GradScaler, 3e38, fused=fused, init_scale=0.25)
    before = model.weight.item()
    scaler.step(optimizer)
    with pytest.warns(RuntimeWarning, match="fallen to 0.125"):
        scaler.update()
    assert model.weight.item() == before


def test_it_warns_once_below_1_and_raises_below_the_least_scale():
    model, scaler, optimizer = prepared(GradScaler, torch.nan, init_scale=2.0, min_scale=0.1)

    def steps(count):
        for _ in range(count):
            scaler.step(optimizer)
            scaler.update()

    with pytest.warns(RuntimeWarning, match=r"'weight\.grad'") as caught:
        steps(4)
    assert (len(caught), ng.all_finite(model.weight)) == (1, True)
    with pytest.raises(ng.NonFiniteError, match=r"'weight\.grad'.*explain"):
        steps(1)


def test_float16_gradients_point_to_master_weights():
    _, scaler, optimizer = prepared(GradScaler, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"unscale FP16 gradients.*MasterWeights"):
        scaler.step(optimizer)


@pytest.mark.filterwarnings("ignore")
def test_it_is_the_scaler_of_lightnings_plugin():
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).float().square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    results = []
    for kind in KINDS:
        torch.manual_seed(0)
        model, scaler = Model(), kind("cpu", 2.0**22)
        plugin = MixedPrecision("16-mixed", "cpu", scaler)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, plugins=plugin, gradient_clip_val=1, **quiet
        )
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(40, 2), batch_size=2))
        results.append((scaler.get_scale(), model.layer.weight.tolist()))
    assert results[0] == results[1]
    assert results[0][0] < 2.0**22
