import copy
import logging
import math

import lightning
import pytest
import torch
import torchmetrics
import transformers
from torch.utils.data import DataLoader

import nanguard as ng
import nanguard.lightning
import nanguard.transformers
from support import NAN
from support.runs.parts import mlp, regression
from support.training import Net, assert_same, batch, is_finite, line_of, start, state

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = start()[0], torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        loss = self.net(batch[0], slope=batch[1])
        self.seen.update(1.0)
        self.log("calls", 1.0, on_epoch=True, on_step=False, reduce_fx="sum", batch_size=1)
        return {"loss": loss}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.other, self.automatic_optimization = start()[0], False

    def training_step(self, batch):
        self.seen.update(1.0)
        self.log("calls", 1.0, on_epoch=True, on_step=False, reduce_fx="sum", batch_size=1)
        for net, optimizer in zip((self.other, self.net), self.optimizers(), strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(net(batch[0], slope=batch[1] if net is self.net else 1.0))
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters()) for net in (self.other, self.net)]


def fit(module, callbacks, poisoned=None, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=callbacks, **quiet, **options
    )
    data = [(batch(number), float(number != poisoned)) for number in range(6)]
    trainer.fit(module, DataLoader(data, None))
    return trainer


class States(lightning.Callback):
    def on_train_start(self, trainer, module):
        self.seen = []

    def on_train_batch_start(self, trainer, module, *_):
        self.seen.append(state(module, *trainer.optimizers))


def with_scaler():
    scaler = torch.amp.GradScaler("cpu", 0.5)
    return {"plugins": lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Module, dict),
        (Module, lambda: {"gradient_clip_val": 1.0, "precision": "bf16-mixed"}),
        (Module, lambda: {"accumulate_grad_batches": 2}),
        (Module, with_scaler),
        (Manual, dict),
    ],
)
def test_lightning_skips_and_explains(kind, options):
    guard, states, module = ng.lightning.NanGuardCallback(on_nonfinite="skip"), States(), kind()
    trainer = fit(module, [states, guard], 2, **options())
    (incident,) = guard.incidents
    assert (incident.finding.op, incident.finding.module) == ("sqrt", "net")
    assert incident.finding.line == line_of(Net, "the root")
    assert_same(states.seen[2], states.seen[3])
    assert is_finite(module)
    assert trainer.callback_metrics["calls"] == 6
    assert trainer.global_step == fit(kind(), [], **options()).global_step
    assert module.seen.compute() == 6
    assert copy.deepcopy(guard).incidents == []


def test_lightning_raises_and_a_healthy_run_is_the_unguarded_one():
    backward, guarded = torch.autograd.backward, Module()
    fit(guarded, [ng.lightning.NanGuardCallback()])
    fit(plain := Module(), [])
    assert_same(state(guarded), state(plain))
    with pytest.raises(ng.NonFiniteError, match="from sqrt"):
        fit(guarded, [ng.lightning.NanGuardCallback()], 1)
    assert is_finite(guarded)
    assert torch.autograd.backward is backward


def test_the_checks_that_lightning_removed(caplog):
    model = start()[0]
    model(batch()).backward()
    ng.lightning.detect_nan_tensors(model, torch.tensor(1.0))
    ng.lightning.print_nan_gradients(model)
    assert not caplog.records
    with pytest.raises(ValueError, match="'loss'"):
        ng.lightning.detect_nan_tensors(model, torch.tensor(NAN))
    model.head.bias.data[0] = model.stem.bias.grad[0] = NAN
    with pytest.raises(ValueError, match=r"'head\.bias'"), caplog.at_level(logging.WARNING):
        ng.lightning.detect_nan_parameters(model)
    assert "'stem.bias.grad'" in caplog.text


@pytest.fixture(scope="module")
def pretrained():
    try:
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 could not be downloaded: {error}")


def tiny():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def texts(poisoned, count=4):
    """A sample with every label ignored makes the mean loss 0 / 0."""
    tokens = torch.arange(8 * count).reshape(count, 8)
    labels = [torch.full_like(x, -100) if n == poisoned else x for n, x in enumerate(tokens)]
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def train(folder, model, callbacks, poisoned=None, kind=transformers.Trainer, **options):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    trainer = kind(model, arguments, train_dataset=texts(poisoned), callbacks=callbacks)
    trainer.train()
    return trainer


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        counted = (inputs.pop("labels") >= 0).float()
        return model(**inputs).logits.square().mean() / counted.sum()  # the division


@pytest.mark.parametrize("accumulated", [1, 2])
def test_transformers_replays_a_custom_loss(tmp_path, accumulated):
    guard, model = ng.transformers.NanGuardCallback(on_nonfinite="skip"), tiny()
    trainer = train(tmp_path, model, [guard], 2, OwnLoss, gradient_accumulation_steps=accumulated)
    (incident,) = guard.incidents
    assert (incident.finding.op, incident.finding.line) == ("div", line_of(OwnLoss, "the division"))
    assert is_finite(model)
    assert trainer.optimizer.state[model.lm_head.weight]["step"] == 4 / accumulated - 1
    assert "training_step" not in vars(trainer)


def test_transformers_raises_and_a_healthy_run_is_the_unguarded_one(tmp_path):
    backward, guarded, plain = torch.autograd.backward, tiny(), tiny()
    train(tmp_path, guarded, [ng.transformers.NanGuardCallback()])
    train(tmp_path, plain, [])
    assert_same(state(guarded), state(plain))
    with pytest.raises(ng.NonFiniteError, match="weights were not updated"):
        train(tmp_path, guarded, [ng.transformers.NanGuardCallback()], 1)
    assert is_finite(guarded)
    assert torch.autograd.backward is backward


@pytest.mark.parametrize("loop", ["own", "lightning", "transformers"])
def test_a_distilgpt2_fine_tune_survives_a_poisoned_step(pretrained, loop, tmp_path):
    model = pretrained.train()
    model.transformer.wte.requires_grad_(False)  # Half of the weights, and of the time.
    batches = [{key: x[None] for key, x in sample.items()} for sample in texts(1, 3)]

    def loss_of(batch):
        return model(**batch).loss  # the loss

    if loop == "own":
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
        guard = ng.Guard(model, optimizer, on_nonfinite="skip")
        for each in batches:
            guard(lambda x: (optimizer.zero_grad(), loss_of(x).backward(), optimizer.step()))(each)
    elif loop == "lightning":
        module, guard = Module(), ng.lightning.NanGuardCallback(on_nonfinite="skip")
        module.net, module.training_step = model, loss_of
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        lightning.Trainer(max_epochs=1, callbacks=guard, **options).fit(module, iter(batches))
    else:
        guard = ng.transformers.NanGuardCallback(on_nonfinite="skip")
        train(tmp_path, model, [guard], 1)
    (incident,) = guard.incidents
    assert is_finite(model)
    assert incident.finding.op in ("nll_loss_forward", "div")
    assert "loss_utils.py" in incident.finding.inside
    if loop != "transformers":
        assert incident.finding.line == line_of(loss_of, "the loss")


def test_a_replay_moves_no_counter_of_a_transformers_trainer(tmp_path):
    """As in reinforcement learning, where a count says when to sample again."""

    class Sampling(OwnLoss):
        def training_step(self, *args, **kwargs):
            self.count = getattr(self, "count", 0) + 1
            self.state.num_input_tokens_seen += 8
            vars(self).setdefault("metrics", {"train": []})["train"].append(self.count)
            return super().training_step(*args, **kwargs)

    guard = ng.transformers.NanGuardCallback(on_nonfinite="skip")
    trainer = train(tmp_path, tiny(), [guard], 2, Sampling)
    assert (trainer.count, trainer.metrics) == (4, {"train": [1, 2, 3, 4]})
    assert (trainer.state.num_input_tokens_seen, guard.incidents[0].finding.op) == (32, "div")


@pytest.mark.parametrize("poisoned", [2, 5], ids=["middle", "last"])
@pytest.mark.parametrize("accumulated", [1, 2])
def test_lightning_without_sync_ends_as_it_does_with(accumulated, poisoned):
    class Fused(Module):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), fused=True)

    def run(action, sync):
        guard, module = ng.lightning.NanGuardCallback(action, sync=sync), Fused()
        trainer = fit(module, [guard], poisoned, accumulate_grad_batches=accumulated)
        found = [(each.step, each.finding.op, each.finding.line) for each in guard.incidents]
        return found, state(module, *trainer.optimizers), module.seen.compute()

    assert_same(run("skip", sync=False), run("skip", sync=True))
    with pytest.raises(ng.NonFiniteError, match="from sqrt"):
        run("raise", sync=False)


@pytest.mark.parametrize("accumulated", [1, 2])
def test_transformers_without_sync_ends_as_it_does_with(tmp_path, accumulated):
    def run(sync):
        guard, model = ng.transformers.NanGuardCallback("skip", sync=sync), tiny()
        options = {"gradient_accumulation_steps": accumulated, "optim": "adamw_torch_fused"}
        trainer = train(tmp_path, model, [guard], 2, OwnLoss, **options)
        found = [(each.step, each.finding.op, each.finding.line) for each in guard.incidents]
        assert len(found) == 1
        return found, state(model, trainer.optimizer)

    assert_same(run(sync=False), run(sync=True))


def jump_at(step):
    return lambda optimizer: torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda number: 1 if number < step else 1000
    )


def test_lightning_rolls_back_and_its_checkpoint_keeps_the_cap(tmp_path):
    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch):
            return (self.net(batch[0]) - batch[1]).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            return [optimizer], [{"scheduler": jump_at(30)(optimizer), "interval": "step"}]

    def run(epochs, **resume):
        guard, module = ng.lightning.NanGuardCallback(rollbacks=1), Regression()
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            max_epochs=epochs, callbacks=guard, gradient_clip_val=1, **quiet
        )
        trainer.fit(module, DataLoader(list(map(regression, range(80))), None), **resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        assert module.training_step(regression(-1)) < 1
        return [(each.finding.code, each.finding.since) for each in guard.warnings]

    assert run(1) == [("diverged", 30)]
    assert run(2, ckpt_path=tmp_path / "last.ckpt") == []


def test_transformers_rolls_back_and_its_checkpoint_keeps_the_cap(tmp_path):
    def run(steps, resume):
        guard, model = ng.transformers.NanGuardCallback(rollbacks=1), tiny()
        optimizer = torch.optim.AdamW(model.parameters(), 0.003)
        options = {"use_cpu": True, "save_steps": 60, "report_to": [], "disable_tqdm": True}
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, max_steps=steps, **options),
            train_dataset=texts(None),
            callbacks=[guard],
            optimizers=(optimizer, jump_at(30)(optimizer)),
        )
        trainer.train(resume)
        tokens = texts(None)[0]["input_ids"][None]
        assert model.eval()(tokens, labels=tokens).loss < math.log(50)
        return guard.warnings

    (warning,) = run(60, resume=False)
    assert warning.finding.since == 30
    assert "capped the learning rate at 0.003" in warning.outcome
    assert run(80, resume=True) == []
