"""What torch's modules and optimizers hold beside parameters, buffers and state."""

import collections
import cProfile
import functools
import io
import operator
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import nanguard as ng
from support import INF, NAN

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def bad():
    return torch.tensor([1.0, NAN])


def holding(**attributes):
    model = nn.Sequential(nn.Linear(2, 2))
    vars(model[0]).update(attributes)
    return model


def registered(model):
    return [name for name, _ in (*model.named_parameters(), *model.named_buffers())]


def spoiled_layer():
    layer = nn.Linear(2, 2)
    layer.bias.data[0] = NAN
    return layer


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (bad, ""),
        (lambda: bad().numpy(), ""),
        (lambda: [(1, bad())], ".0.1"),
        (lambda: {3: bad()}, ".3"),
        (lambda: types.SimpleNamespace(shadow={"w": bad()}), ".shadow.w"),
        (lambda: [spoiled_layer()], ".0.bias"),
        (lambda: functools.partial(torch.add, other=bad()), ".keywords.other"),
        (lambda: torch.distributions.Normal(bad(), 1.0, validate_args=False), ".loc"),
    ],
)
def test_an_unregistered_tensor_is_read(make, name):
    model = holding(held=make())
    assert list(ng.scan(model).bad) == [f"0.held{name}"]
    assert not ng.all_finite(model)
    with pytest.raises(ng.NonFiniteError):
        ng.check(model)


def test_what_is_no_tensor_is_left_alone():
    class Loud:
        @property
        def value(self):
            raise AssertionError

        def __getattr__(self, name):
            raise AssertionError(name)

    class Loop:
        def __init__(self, model):
            self.model, self.last = model, bad()
            self.optimizer = torch.optim.SGD(model.parameters())

    data = torch.utils.data.TensorDataset(bad())
    stream = iter([bad()])
    model = holding(
        max_norm=INF,
        limits=(np.float32(INF), [NAN]),
        data=data,
        loader=torch.utils.data.DataLoader(data),
        stream=stream,
        others=[Loud(), object(), torch, nn.Linear, torch.float16, torch.Generator()],
        placeholder=torch.empty(2, device="meta"),
    )
    model.loop = Loop(model)
    assert list(ng.scan(model)) == registered(model)
    assert ng.all_finite(model)
    assert len(list(stream)) == 1


def test_no_tensor_is_counted_twice():
    model = nn.Sequential(nn.LSTM(2, 2), nn.Linear(2, 2))
    weight = model[1].weight
    model.again = [weight, weight.data, weight.t(), model[0], model]
    assert list(ng.scan(model)) == registered(model)


@pytest.mark.parametrize(
    ("name", "values", "is_deliberate"),
    [
        ("causal", [[0, -INF], [0, 0]], True),
        ("attn_bias", [[-0.5, -INF], [1, 0]], True),
        ("fill", -INF, True),
        ("best_loss", INF, True),
        ("upper", [1, INF], True),
        ("mask", [0, -INF, NAN], False),
        ("mask", [0, INF], False),
        ("cache", [1, -INF], False),
        ("last_loss", INF, False),
        ("weight_copy", [0, -INF], False),
        ("max_value", INF, False),
        ("clamp_max", INF, True),
        ("min_per_class", [1, INF], True),
        ("min_value", -INF, False),
        ("low_rank", [1, INF], False),
        ("clip_features", [1, -INF], False),
        ("logits", [-INF, -INF], False),
        ("hidden", [-INF, -INF], False),
        ("log_prob", -INF, False),
        ("features_high", [-INF, -INF], False),
        ("action_high", [1, INF], True),
        ("lo", [-INF, -INF], True),
        ("log_zero", -INF, True),
    ],
)
def test_deliberate_inf_in_an_attribute(name, values, is_deliberate):
    for held in torch.tensor(values), [torch.tensor(values)]:
        model = holding(**{name: held})
        assert ng.scan(model).ok == is_deliberate
        assert not ng.scan(model, strict=True).ok
        assert not ng.all_finite(model)


@pytest.mark.parametrize(
    ("name", "values", "is_deliberate"),
    [
        ("input_min", -INF, True),
        ("output_max", INF, True),
        ("clip_max", INF, True),
        ("input_max", [INF, INF], False),
        ("input_max", NAN, False),
        ("min_val", -INF, False),
        ("max_val", INF, False),
        ("running_max", INF, False),
        ("input_amax", INF, False),
    ],
)
def test_an_open_clamp_is_no_overflowed_observer(name, values, is_deliberate, tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer(name, torch.tensor(values))
    torch.save(model.state_dict(), file := tmp_path / "model.pt")
    assert ng.scan(model).ok == ng.scan(file).ok == is_deliberate
    assert not ng.all_finite(model)


def test_extra_state():
    class Layer(nn.Module):
        def get_extra_state(self):
            return {"scale": get()}

    get = bad
    assert list(ng.scan(Layer()).bad) == ["_extra_state.scale"]
    get = [].pop
    assert "IndexError" in ng.scan(Layer()).unread["_extra_state"]


class Steering:
    def __init__(self, vector, **others):
        vars(self).update(others, vector=vector)

    def __call__(self, module, args, output):
        return output + self.vector


@pytest.mark.parametrize(
    "make",
    [
        lambda x: lambda module, args, output: output + x,
        lambda x: functools.partial(print, file=x),
        lambda x: Steering(x),
        lambda x: Steering(x).__call__,
    ],
)
def test_what_a_hook_keeps_is_read(make):
    model = holding()
    model[0].register_forward_hook(make(x := bad()))
    (name,) = ng.scan(model).bad
    assert name.startswith("0.hooks.0.")
    x[1] = -INF
    assert (ng.scan(model).ok, ng.all_finite(model)) == (True, False)


def test_a_hook_does_not_lead_to_the_rest_of_the_program():
    whole = nn.Sequential(layer := nn.Linear(2, 2), other := spoiled_layer())
    layers, optimizer = list(whole), torch.optim.SGD(whole.parameters())
    optimizer.slow = bad()
    layer.register_forward_pre_hook(lambda *_: print(whole, layers, optimizer))
    layer.register_forward_hook(Steering(torch.ones(2), layer=layer, other=other))
    assert list(ng.scan(layer)) == ["weight", "bias", "hooks.0.vector"]


def test_an_exported_program_is_read():
    def exported(spoil=None):
        return holding(net=torch.export.export(Net(spoil), (torch.ones(1, 1, 2, 2),)))

    assert ng.scan(exported()).ok
    assert list(ng.scan(exported(lambda m: m.fc.bias)).bad) == ["0.net.fc.bias"]
    assert len(ng.scan(exported(lambda m: m.offset)).bad) == 1


@pytest.mark.parametrize(("first", "is_ok"), [(0.3, True), (NAN, False), (-INF, False)])
def test_a_distribution_may_have_masked_logits(first, is_ok):
    logits = torch.tensor([[first, -INF, -INF], [1, 2, -INF]])
    policy = torch.distributions.Categorical(logits=logits, validate_args=False)
    assert ng.scan(holding(policy=policy)).ok == is_ok


@pytest.mark.parametrize(
    "wrap",
    [nn.utils.weight_norm, nn.utils.spectral_norm, lambda m: prune.identity(m, "weight")],
)
def test_a_weight_that_a_hook_makes_is_good_once_its_parameters_are(wrap):
    model = wrap(nn.Linear(2, 2))
    good = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for parameter in model.parameters():
        parameter.data.fill_(NAN)
    model(torch.ones(2))
    assert not ng.all_finite(model)
    model.load_state_dict(good)
    assert ng.all_finite(model)


def test_a_bad_weight_that_comes_of_finite_parameters():
    layer = nn.Linear(2, 2)
    nn.init.zeros_(layer.weight)
    assert list(ng.scan(nn.utils.weight_norm(layer)).bad) == ["weight"]


def test_unscale_reaches_the_gradient_of_every_tensor_once():
    hidden, prompt = nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    model = holding(hidden=[hidden], prompt=prompt, constant=torch.full((2,), 3.0))
    model.register_buffer("gain", torch.ones((), requires_grad=True))
    model[0].again = [*model.parameters(), prompt]
    loss = hidden(model(prompt)).sum() * model.gain
    learned = [*model.parameters(), *hidden.parameters(), prompt, model.gain]
    expected = torch.autograd.grad(loss, learned, retain_graph=True)
    (loss * 8).backward()
    assert "0.hidden.0.bias.grad" in ng.unscale([model, hidden], 8.0)[0][0]
    assert not ng.unscale_([model, hidden], 8.0)
    assert all(map(torch.equal, [each.grad for each in learned], expected))
    assert model[0].constant.tolist() == [3, 3]
    prompt.grad[0] = NAN
    assert list(ng.scan(model).bad) == ["0.prompt.grad"]


def trained_pair(refer):
    pair = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    vars(pair[0])["other"] = refer(pair)
    (pair(torch.ones(2)).sum() * 4).backward()
    return pair


@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Sequential])
@pytest.mark.parametrize(
    "refer",
    [
        lambda pair: pair,
        lambda pair: [pair],
        lambda pair: pair.extra_repr,
        lambda pair: pair[1].forward,
        lambda pair: lambda: pair[1],
        lambda pair: functools.partial(print, pair[1]),
        lambda pair: torch.optim.SGD(pair.parameters()),
        lambda pair: [nn.Linear(2, 2)],
        lambda pair: types.SimpleNamespace(first=pair[0], second=pair[1]),
    ],
)
def test_unscale_does_not_go_from_one_model_to_another(refer, wrap):
    first, second = trained_pair(refer)
    ng.unscale_(wrap(first), 4.0)
    ng.unscale_(second, 4.0)
    assert second.bias.grad.item() == 1


@pytest.mark.parametrize(
    "refer",
    [
        lambda pair: pair[1],
        lambda pair: [pair[1]],
        lambda pair: pair[1].bias,
        lambda pair: list(pair[1].parameters()),
        lambda pair: types.SimpleNamespace(critic=pair[1]),
    ],
)
def test_a_gradient_that_may_be_another_models_is_refused_unless_the_call_has_it(refer):
    first, second = trained_pair(refer)
    for call in ng.unscale_, ng.unscale:
        with pytest.raises(TypeError, match=r"whether to scale 'other.*grad'"):
            call(first, 4.0)
    assert second.bias.grad.item() == 4
    ng.unscale_([first, second], 4.0)
    assert second.bias.grad.item() == 1


Step = collections.namedtuple("Step", "state reward")
ENTRIES = [
    lambda x: x,
    lambda x: (1, [x], "a"),
    lambda x: {"id": 1, "state": x},
    lambda x: Step(x, 0.5),
    lambda x: Steering(x),
    lambda x: np.array([None, {"state": x}]),
]


@pytest.mark.parametrize("entry", ENTRIES)
def test_one_entry_among_many_is_found(entry):
    history = collections.deque(entry(0.5) for _ in range(500))
    model = holding(history=history)
    assert ng.all_finite(model)
    history[321] = entry(weight := nn.Parameter(bad()))
    history.append(history)
    assert not ng.all_finite(model)
    weight.sum().backward()
    with pytest.raises(TypeError, match=r"whether to scale '0\.history\.321"):
        ng.unscale_(model, 2.0)


@pytest.mark.parametrize("entry", ENTRIES[:-1])
@pytest.mark.parametrize(
    ("item", "call"), [(float, ng.all_finite), (np.ones, lambda model: ng.unscale_(model, 2.0))]
)
def test_a_long_history_takes_no_python_call_for_each_entry(entry, item, call):
    model = holding(history=[entry(item(2)) for _ in range(5000)])
    call(model)
    with cProfile.Profile() as profile:
        call(model)
    assert sum(each.callcount for each in profile.getstats()) < 1000


def test_main_grad_is_a_gradient():
    model = nn.Linear(1, 1)
    model.weight.main_grad = torch.tensor([[8.0]])
    ng.unscale_(model, 4.0)
    assert model.weight.main_grad.item() == 2
    model.weight.main_grad[0] = NAN
    assert list(ng.scan(model).bad) == ["weight.main_grad"]


def test_an_optimizer_has_its_own_tensors_and_not_the_models():
    layer = spoiled_layer()
    model = holding(hidden=[layer])
    optimizer = torch.optim.Adam(layer.parameters(), lr=torch.tensor(0.1))
    optimizer.model, optimizer.weights = model, list(layer.parameters())
    assert list(ng.scan(optimizer)) == ["param_groups.0.lr"]
    assert list(ng.scan([optimizer, model]).bad) == ["1.0.hidden.0.bias"]
    optimizer.slow = [bad()]
    assert list(ng.scan(optimizer).bad) == ["slow.0"]


class Net(nn.Module):
    def __init__(self, spoil=None):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(1, 2, 1), nn.Linear(2, 2)
        self.offset, self.terms = torch.ones(2), [torch.ones(2)]
        self.mask = torch.tensor([0, -INF])
        if spoil:
            spoil(self).data.view(-1)[0] = NAN

    def forward(self, x):
        return (self.fc(self.conv(x)) + self.offset + self.terms[0] + self.mask).softmax(-1)


def reloaded(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def jit():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit


def scripted(model):
    return jit().script(model)


def traced(model):
    return jit().trace(model, torch.ones(1, 1, 2, 2), check_trace=False)


def frozen(model):
    return jit().freeze(scripted(model))


@pytest.mark.parametrize(
    "convert",
    [
        scripted,
        traced,
        frozen,
        lambda model: jit().freeze(traced(model)),
        lambda model: reloaded(frozen(model)),
        lambda model: reloaded(scripted(model)),
        lambda model: jit().optimize_for_inference(scripted(model)),
        lambda model: nn.Sequential(frozen(model)),
        lambda model: torch.export.export(model, (torch.ones(1, 1, 2, 2),)).module(),
    ],
)
def test_torchscript_and_export(convert):
    assert ng.scan(convert(Net().eval())).ok
    parts = [lambda m: m.conv.weight, lambda m: m.fc.bias, lambda m: m.offset, lambda m: m.terms[0]]
    for spoil in parts:
        model = convert(Net(spoil).eval())
        assert not ng.all_finite(model)
        assert len(ng.scan(model).bad) == 1


class Alibi(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.upper = nn.Linear(2, 2), torch.tensor([1, INF])
        self.alibi = torch.tensor([[0.5, -INF, -INF], [1, 2, -INF]])

    def forward(self, x):
        return torch.minimum((self.fc(x) + self.alibi[:, : x.size(-1)]).softmax(-1), self.upper)


@pytest.mark.parametrize(
    "convert",
    [traced, lambda m: reloaded(frozen(m)), lambda m: reloaded(jit().freeze(traced(m)))],
)
def test_a_nameless_constant_is_judged_by_its_use(convert):
    report = ng.scan(convert(Alibi().eval()))
    assert (report.ok, len(report.notes)) == (True, 2)
    for name, value in ("fc.weight", -INF), ("fc.bias", -INF), ("alibi", INF), ("upper", NAN):
        model = Alibi().eval()
        operator.attrgetter(name)(model).data.view(-1)[0] = value
        assert len(ng.scan(convert(model)).bad) == 1, name


def test_a_frozen_weight_keeps_its_name():
    assert list(ng.scan(frozen(Net(lambda m: m.fc.bias).eval())).bad) == ["fc.bias"]


@pytest.mark.parametrize("convert", [lambda model: model, scripted, frozen])
def test_torchs_own_quantized_layers(convert):
    def quantized(layer):
        return convert(torch.ao.quantization.quantize_dynamic(nn.Sequential(layer)).eval())

    assert ng.scan(quantized(nn.Linear(2, 2))).ok
    assert len(ng.scan(quantized(spoiled_layer())).bad) == 1


def test_the_state_of_a_metric():
    metrics = pytest.importorskip("torchmetrics")
    model = nn.ModuleDict(
        {
            "low": metrics.MinMetric(),
            "high": metrics.MaxMetric(),
            "all": metrics.CatMetric(nan_strategy="disable"),
            "mean": metrics.MeanMetric(nan_strategy="disable"),
        }
    )
    report = ng.scan(model)
    assert (report.ok, list(report.notes)) == (True, ["low.min_value", "high.max_value"])
    assert not ng.all_finite(model)
    for metric in model.values():
        metric(torch.ones(2))
    assert ng.all_finite(model)
    model["all"].update(bad())
    model["mean"].update(bad())
    model["high"].update(torch.tensor(INF))
    assert list(ng.scan(model).bad) == ["high.max_value", "all.value.1", "mean.mean_value"]
    model["all"].update(torch.tensor([0, -INF]))
    assert "all.value.2" in ng.scan(model).bad
    assert ng.scan(metrics.wrappers.MinMaxMetric(metrics.MeanMetric())).ok


@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.orthogonal,
        functools.partial(torch.compile, backend="eager"),
        torch.fx.symbolic_trace,
        nn.DataParallel,
    ],
)
def test_a_wrapped_layer_is_clean(wrap):
    model = wrap(nn.Linear(2, 2))
    model(torch.ones(1, 2)).sum().backward()
    assert ng.all_finite(model)
    assert len(ng.unscale(model, 2.0)[0]) == len(list(model.parameters()))


@pytest.mark.parametrize("family", ["gpt2", "t5", "llama"])
def test_a_language_model_has_nothing_but_what_it_registers(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 16}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes))
    assert list(ng.scan(model)) == registered(model)
    assert ng.all_finite(model)


@pytest.mark.parametrize("family", ["mamba", "xlstm"])
def test_a_cache_of_a_models_own_class(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "num_heads": 2, "vocab_size": 16}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes))
    tokens = torch.ones(1, 2, dtype=torch.long)
    assert ng.scan(model.eval()(tokens, use_cache=True)).ok
    model.get_input_embeddings().weight.data.fill_(NAN)
    assert not ng.all_finite(model(tokens, use_cache=True).cache_params)


def test_a_lightning_module_does_not_lead_to_its_trainer():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, clip=INF):
            super().__init__()
            self.save_hyperparameters()
            self.fc = nn.Linear(2, 1)

        def training_step(self, batch):
            self.log("unused", NAN)
            return self.fc(batch.nan_to_num()).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer, model = lightning.Trainer(max_steps=1, accelerator="cpu", **quiet), Module()
    trainer.fit(model, torch.utils.data.DataLoader([bad()]))
    assert {name.removesuffix(".grad") for name in ng.scan(model)} == set(registered(model))
    assert list(ng.scan(model.optimizers())) == list(ng.scan(trainer.optimizers[0]))


def test_every_weight_of_a_frozen_transformer_layer_is_read():
    for name, _ in nn.TransformerEncoderLayer(4, 2, 4).named_parameters():
        layer = nn.TransformerEncoderLayer(4, 2, 4).eval()
        layer.get_parameter(name).data.view(-1)[0] = NAN
        for model in frozen(layer), reloaded(frozen(layer)):
            assert not ng.all_finite(model), name


def test_a_quantized_lstm():
    model = nn.Sequential(nn.LSTM(2, 2))
    assert ng.scan(torch.ao.quantization.quantize_dynamic(model)).ok
    model[0].bias_hh_l0.data[0] = NAN
    assert len(ng.scan(torch.ao.quantization.quantize_dynamic(model)).bad) == 1


@pytest.fixture
def one_rank():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_distributed_models_flat_gradients_are_scaled_once(is_sharded):
    from torch.distributed.fsdp import FullyShardedDataParallel

    layer = nn.Linear(2, 1)
    if is_sharded:
        model = FullyShardedDataParallel(layer, device_id=torch.device("cpu"), use_orig_params=True)
    else:
        model = nn.parallel.DistributedDataParallel(layer, gradient_as_bucket_view=True)
    (model(torch.ones(1, 2)).sum() * 8).backward()
    assert not ng.unscale_(model, 8.0)
    assert (layer.bias.grad.item(), len(ng.scan(model))) == (1, 4)
