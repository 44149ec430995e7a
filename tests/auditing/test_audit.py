import io
import json

import numpy as np
import paddle
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nanguard as ng
from support import INF, NAN


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.BatchNorm1d(4), nn.Linear(4, 2))


def loader(*bad_rows):
    x = torch.randn(12, 3, generator=torch.Generator().manual_seed(1))
    x[list(bad_rows), 0] = NAN
    return DataLoader(TensorDataset(x, torch.arange(12) % 2), 4)


def metrics(net, batch):
    logits = net(batch[0])
    right = (logits.argmax(-1) == batch[1]).float().mean()
    return {"loss": nn.functional.cross_entropy(logits, batch[1]), "acc": {"top1": right}}


def test_it_names_the_batches_and_samples_and_averages_the_rest(capsys):
    net = model()
    audit = ng.audit(net, {"clean": loader(), "dirty": loader(5, 6)}, metrics)
    dirty = audit["dirty"]
    assert (audit.ok, audit["clean"].ok, audit["clean"].finding) == (False, True, None)
    assert (dirty.batches, dirty.bad_batches, dirty.bad_samples) == (3, [1], {1: [1, 2]})
    assert (dirty.finding.phase, dirty.finding.module, dirty.finding.step) == ("input", "0", 1)
    assert "the argument 'batch.0' has 2 NaN" in dirty.finding.cause
    each = [metrics(net.eval(), batch) for batch in loader()][::2]
    assert dirty.metrics == pytest.approx(
        {
            "loss": np.mean([x["loss"].item() for x in each]),
            "acc.top1": np.mean([x["acc"]["top1"].item() for x in each]),
        }
    )
    printed = capsys.readouterr().out
    assert printed.split()[:8] == ["NaN", "or", "Inf", "in", "1", "of", "6", "batches"]
    assert ["bad", "batches", "0", "1"] in [line.split() for line in printed.splitlines()]
    assert json.loads(audit.to_json())["loaders"]["dirty"]["bad_samples"] == {"1": [1, 2]}
    with pytest.raises(TypeError, match=r"audit\.ok"):
        bool(audit)


def test_an_accuracy_does_not_hide_the_nan_that_it_came_from():
    result = ng.audit(model(), loader(9), lambda *both: metrics(*both)["acc"])[0]
    assert (result.bad_samples, result.finding.phase) == ({2: [1]}, "input")


def test_a_step_that_raises_on_nan_is_a_bad_batch_and_any_other_error_passes():
    def step(net, batch):
        return torch.distributions.Categorical(logits=net(batch[0])).entropy().mean()

    assert ng.audit(model(), loader(0, 11), step)[0].bad_samples == {0: [0], 2: [3]}
    with pytest.raises(ZeroDivisionError):
        ng.audit(model(), loader(), lambda *_: 1 / 0)


def test_it_runs_in_eval_mode_without_gradients_and_restores_each_mode_whatever_happens():
    net, seen = model(), []
    net[2].eval()
    before = [each.training for each in net.modules()]

    def step(net, batch):
        seen.append((torch.is_grad_enabled(), any(each.training for each in net.modules())))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ng.audit(net, loader(), step)
    assert (seen, [each.training for each in net.modules()]) == ([(False, False)], before)
    assert not any(each._forward_hooks for each in net.modules())


@pytest.mark.parametrize(
    ("loaders", "batches"),
    [
        (lambda: loader(), [3]),
        (lambda: iter(loader()), [3]),
        (lambda: list(loader()), [3]),
        (lambda: [loader(), loader()], [3, 3]),
        (lambda: [torch.ones(2, 3)] * 2, [2]),
        (lambda: [{"input": torch.ones(2, 3), "label": 1}], [1]),
        (lambda: [[torch.ones(2, 3)] * 2, [torch.ones(2, 3)]], [2, 1]),
    ],
)
def test_loaders_of_every_shape(loaders, batches):
    assert [each.batches for each in ng.audit(model(), loaders()).values()] == batches


@pytest.mark.parametrize(
    ("loaders", "options", "says"),
    [
        ([], {}, "no loaders"),
        (iter([]), {}, "no batches"),
        (torch.ones(2, 3), {}, "in a list"),
        (loader(), {"max_batches": 0}, "at least 1"),
        (loader(), {"callbacks": [print]}, "on_batch_end"),
    ],
)
def test_what_would_check_nothing_is_refused(loaders, options, says):
    with pytest.raises((TypeError, ValueError), match=says):
        ng.audit(model(), loaders, **options)


def test_callbacks_hear_each_event_and_no_batch_is_drawn_beyond_the_limit(capsys):
    events, batches = [], iter(loader(0))

    class Callback:
        def __getattr__(self, name):
            return lambda *args: events.append((name, *args[:2]))

    options = {"max_batches": 2, "callbacks": Callback(), "verbose": False}
    audit = ng.audit(model(), {"a": batches}, **options)
    each = [(f"on_batch_{edge}", "a", n) for n in range(2) for edge in ("start", "end")]
    assert events == [("on_run_start",), *each, ("on_run_end", audit)]
    assert (len(list(batches)), capsys.readouterr().out) == (1, "")


def test_headroom_is_that_of_the_layer_with_the_largest_output():
    net = model().eval()
    net[2].weight.data *= 1e4
    net[3].weight.data *= 1e-3
    expected = max(net[:3](x).abs().max().item() for x, _ in loader())
    headroom = ng.audit(net, loader())[0].headroom
    assert (headroom, headroom.factor) == (("2", expected), 65504 / expected)


@pytest.mark.filterwarnings("ignore:.*encountered in")
def test_paddle_models_and_plain_functions():
    x = np.array([[1.0], [-1.0], [2.0]], np.float32)
    for net, data in (lambda x: np.log(x), x), (PaddleLog(), paddle.to_tensor(x)):
        result = ng.audit(net, [abs(data), data])[0]
        assert (result.bad_samples, result.finding.op) == ({1: [1]}, "log")


class PaddleLog(paddle.nn.Layer):
    def forward(self, x):
        return paddle.log(x)


def printed(results, monkeypatch, columns=80):
    monkeypatch.setenv("COLUMNS", str(columns))
    ng.print_results(results, file=(file := io.StringIO()))
    return file.getvalue()


def test_results_are_flattened_stripped_and_marked(monkeypatch):
    results = [
        {"loss/dataloader_idx_0": torch.tensor(0.5), "f1": {"cat": 1, "dog": np.float32(INF)}},
        {"loss/dataloader_idx_1": NAN, "each": torch.tensor([0.25, 2.0])},
    ]
    assert printed(results, monkeypatch).splitlines() == [
        "  metric  loader 0  loader 1",
        "  loss         0.5   nan (!)",
        "  f1.cat         1",
        "  f1.dog   inf (!)",
        "  each.0                0.25",
        "  each.1                   2",
        "",
        "(!) marks NaN or Inf",
    ]


@pytest.mark.parametrize("columns", [30, 60, 200])
def test_wide_results_split_and_long_names_wrap_with_nothing_lost(monkeypatch, columns):
    name = "validation/" + "x" * 70
    text = printed([{name: number + 0.125} for number in range(9)], monkeypatch, columns)
    assert max(map(len, text.splitlines())) <= columns
    assert all(text.count(f" {number}.125") == 1 for number in range(9))
    tables = text.split("\n\n")
    assert (len(tables) > 1) == (columns < 200)
    assert all("".join(x.split()[0] for x in each.splitlines()[1:]) == name for each in tables)


def test_only_rank_zero_prints(monkeypatch):
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert printed([{"loss": 1.0}], monkeypatch) == ""


def test_a_step_that_raises_by_chance_is_replayed_with_the_same_chance():
    def step(_, x):
        return torch.distributions.Normal((torch.rand(()) - 0.1).log(), 1).mean

    torch.manual_seed(0)
    expected = [number for number in range(40) if torch.rand(()) < 0.1]
    torch.manual_seed(0)
    assert ng.audit(None, [torch.ones(1)] * 40, step)[0].bad_batches == expected != []
