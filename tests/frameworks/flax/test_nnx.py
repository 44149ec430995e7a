"""Guards, traces and audits on Flax NNX's models."""

import json

import numpy as np
import pytest

import nanguard as ng
from support import NAN, import_nnx

nnx = import_nnx()
jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
jnp = jax.numpy
pytestmark = pytest.mark.filterwarnings("error:nanguard")


def linear(seed=0):
    """All have one shape and NumPy's numbers, since each new operation takes long to compile."""
    kernel = np.random.default_rng(seed).normal(size=(4, 4)).astype(np.float32) / 2
    return nnx.Linear(4, 4, rngs=nnx.Rngs(0), kernel_init=lambda *_: jnp.asarray(kernel))


class Scale(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(jnp.ones(4))

    def __call__(self, x, divisor):
        return self.gain * x / divisor


class Block(nnx.Module):
    def __init__(self, seed):
        self.linear, self.scale = linear(seed), Scale()

    def __call__(self, x, divisor):
        return self.scale(self.linear(x), divisor)


class Net(nnx.Module):
    def __init__(self):
        self.blocks = nnx.List([Block(0), Block(1)])
        self.norm, self.head = nnx.BatchNorm(4, rngs=nnx.Rngs(0)), linear(2)

    def __call__(self, x, divisors=(1.0, 1.0)):
        for block, divisor in zip(self.blocks, divisors, strict=True):
            x = block(x, divisor)
        return self.head(self.norm(x))


def update(model, optimizer, x, divisors=(1.0, 1.0), metrics=None):
    loss, gradients = nnx.value_and_grad(lambda m: ((m(x, divisors) - x[:, :1]) ** 2).mean())(model)
    optimizer.update(model, gradients)
    if metrics is not None:
        metrics.update(values=loss)
    return loss


# Tests share these. For modules to be named, a guard or a trace must be the first to call them.
compiled = nnx.jit(update)
STEPS = {"eager": update, "jit": compiled, "donated": nnx.jit(update, donate_argnums=(0, 1))}
ADAM, SGD = optax.adam(0.01), optax.sgd(0.1)


def made(model=None, tx=ADAM):
    model = Net() if model is None else model
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def batch(number):
    return np.random.default_rng(number).normal(size=(4, 4)).astype(np.float32)


def values(*holders):
    arrays = (x for x in jax.tree.leaves(nnx.state(holders)) if "key" not in str(x.dtype))
    return [np.asarray(x).tobytes() for x in arrays]


@pytest.mark.parametrize("kind", STEPS)
def test_a_run_with_bad_steps_ends_as_one_without_them(kind):
    (model, optimizer), twin, step = made(), made(), STEPS[kind]
    metrics, expected = nnx.metrics.Average(), nnx.metrics.Average()
    guard = ng.Guard(model, optimizer, on_nonfinite="skip")
    for number, divisor in enumerate([0.0, 1.0, 2.0, 0.0, 1.0]):
        guard(step)(model, optimizer, batch(number), (1.0, divisor), metrics)
        if divisor:
            step(*twin, batch(number), (1.0, divisor), expected)
    assert values(model, optimizer, metrics) == values(*twin, expected)
    assert ([each.step for each in guard.incidents], guard.metrics()["skipped"]) == ([0, 3], 2)
    finding = guard.incidents[0].finding
    assert (finding.module, finding.code) == ("blocks.1.scale", "division-by-zero")
    assert finding.source == "return self.gain * x / divisor"


def test_an_error_comes_once_the_state_is_as_it_was():
    model, optimizer = made()
    before = values(model, optimizer)
    with pytest.raises(ng.NonFiniteError) as caught:
        ng.Guard(model, optimizer)(compiled)(model, optimizer, batch(0), (0.0, 1.0))
    assert (caught.value.finding.module, values(model, optimizer)) == ("blocks.0.scale", before)


def test_under_warn_the_update_stands_and_is_made_once():
    (model, optimizer), twin = made(), made()
    guard = ng.Guard(model, optimizer, on_nonfinite="warn")
    guard(compiled)(model, optimizer, batch(0), (0.0, 1.0))
    compiled(*twin, batch(0), (0.0, 1.0))
    assert (values(model, optimizer), len(guard.incidents)) == (values(*twin), 1)


@pytest.mark.parametrize("jit", [nnx.jit, lambda function: function], ids=["jit", "eager"])
def test_a_bad_gradient_with_a_finite_loss_is_blamed_on_its_module(jit, marked):
    class Norm(nnx.Module):
        def __call__(self, x):
            return jnp.sqrt(x * x).sum()  # here

    model = nnx.Sequential(linear(), Norm())
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    guard, before = ng.Guard(model, optimizer, on_nonfinite="skip"), values(model, optimizer)

    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: m(x))(model))

    guard(jit(step))(model, optimizer, jnp.zeros((4, 4)))
    finding = guard.incidents[0].finding
    assert (finding.op, finding.phase, finding.line) == ("sqrt", "backward", marked())
    assert (finding.module, values(model, optimizer)) == ("layers.1", before)
    assert finding.chain[-1].what.startswith("reached layers.0.")


def test_a_replay_draws_the_same_numbers_and_the_next_step_draws_others():
    model = nnx.Sequential(linear(), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    guard, masks = ng.Guard(model, on_nonfinite="skip"), []

    @guard
    def step(x):
        masks.append(np.asarray(y := model(x)) == 0)
        return (1 / y).sum() ** 2

    step(batch(0))
    step(batch(0))
    assert (masks[0] == masks[1]).all()
    assert not (masks[0] == masks[-1]).all()


def test_weights_that_were_bad_before_are_not_skipped_past():
    model, optimizer = made()
    model.head.bias[...] = jnp.full(4, NAN)
    with pytest.raises(ng.NonFiniteError, match=r"'head\.bias' is bad already") as caught:
        ng.Guard(model, optimizer, on_nonfinite="skip")(update)(model, optimizer, batch(0))
    assert caught.value.finding.code == "bad-weights"


def test_masks_and_the_inf_in_an_optimizers_state_are_no_incident():
    model = linear()
    model.mask = nnx.Variable(jnp.triu(jnp.full((4, 4), -jnp.inf), 1))
    plateau = optax.chain(optax.sgd(0.01), optax.contrib.reduce_on_plateau(accumulation_size=9))
    optimizer = nnx.Optimizer(model, plateau, wrt=nnx.Param)

    @(guard := ng.Guard(model, optimizer))
    @nnx.jit
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda m: (m(x) ** 2).mean())(model)
        optimizer.update(model, gradients, value=loss)
        return loss

    losses = [float(step(model, optimizer, batch(number))) for number in range(2)]
    assert (guard.incidents, guard.metrics()["loss"]) == ([], losses[-1])


def test_a_step_that_returns_the_state_is_not_said_to_be_skipped():
    model, optimizer = made()
    graph, state = nnx.split((model, optimizer))

    def step(state):
        parts = nnx.merge(graph, state, copy=True)
        return update(*parts, batch(0), (0.0, 1.0)), nnx.state(parts)

    with pytest.raises(ng.NonFiniteError, match="give the guard no model"):
        ng.Guard(model, optimizer, on_nonfinite="skip")(jax.jit(step))(state)


@pytest.mark.parametrize("how", ["closure", "cached_partial"])
@pytest.mark.parametrize("on_nonfinite", ["skip", "warn"])
def test_what_the_step_closes_over_is_protected_too(how, on_nonfinite):
    (model, optimizer), other, metrics = (
        made(Scale(), SGD),
        made(Scale(), SGD),
        nnx.metrics.Average(),
    )
    before = values(*other, metrics)

    def step(model, optimizer, metrics, divisor):
        return update(model, optimizer, batch(0), divisor, metrics)

    bound = {
        "closure": lambda divisor: step(*other, metrics, divisor),
        "cached_partial": nnx.cached_partial(nnx.jit(step), *other, metrics),
    }
    ng.Guard(model, optimizer, on_nonfinite=on_nonfinite)(bound[how])(0.0)
    if on_nonfinite == "skip":
        assert values(*other, metrics) == before
    else:
        assert (other[1].step[...], metrics.count[...]) == (1, 1)


class Summing(Scale):
    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.total = wrap, wrap(jnp.zeros(()))

    def __call__(self, x, divisor):
        self.total = self.wrap(self.total[...] + (y := super().__call__(x, divisor)).mean())
        return y


def test_an_array_that_is_in_no_variable_is_put_back():
    model, optimizer = made(Summing(jnp.asarray), SGD)
    step = ng.Guard(model, optimizer, on_nonfinite="skip")(compiled)
    for divisor in 2.0, 0.0:
        step(model, optimizer, batch(0), divisor)
    assert model.total == pytest.approx(batch(0).mean() / 2)


GROWTH = {
    "attribute": lambda model, new: setattr(model.parts[0], "more", new),
    "item": lambda model, new: model.parts.append(new),
    "in a dict": lambda model, new: model.table["inner"].append(new),
    "in another's place": lambda model, new: setattr(model.parts[0], "gain", new),
}


@pytest.mark.parametrize("where", GROWTH)
def test_a_variable_that_is_added_between_steps_is_protected(where):
    model, new = Scale(), nnx.Param(jnp.ones(4))
    model.parts, model.table = nnx.List([Scale()]), nnx.data({"inner": [Scale()]})
    guard = ng.Guard(model, on_nonfinite="skip", replay=False)
    step = guard(lambda factor: new.set_value(new[...] * factor))
    step(2.0)
    GROWTH[where](model, new)
    step(NAN)
    assert (new[...].tolist(), len(guard.incidents)) == ([2.0] * 4, 1)


def test_a_bad_variable_that_replaces_the_old_is_not_said_to_be_skipped():
    model, optimizer = made(Summing(nnx.BatchStat), SGD)
    with pytest.raises(ng.NonFiniteError, match="has made 'total' anew"):
        ng.Guard(model, optimizer, on_nonfinite="skip")(compiled)(model, optimizer, batch(0), 0.0)


def test_variables_that_hold_no_plain_array_come_through_a_rollback():
    model = nnx.Sequential(linear(0), linear(1))
    model.bias, model.key = nnx.Param(None), nnx.Variable(jax.random.key(0))
    model.sums = nnx.Variable({"a": jnp.zeros(4)})
    _, _, guard, step = line(optax.sgd(lambda n: jnp.where(n < 30, 0.02, 3)), model, rollbacks=1)
    while not guard.warnings:
        model.sums.set_value({"a": jnp.full(4, float(guard.metrics()["steps"]))})
        step(batch(guard.metrics()["steps"]))
    assert "Went back to step 25" in guard.warnings[0].outcome
    assert (model.sums.get_value()["a"][0], model.bias.get_value()) == (25, None)


def test_a_decorated_step_works_in_a_block_and_its_weights_are_logged(tmp_path):
    model, optimizer = made(Scale(), SGD)
    with ng.Guard(model, optimizer, on_nonfinite="skip", log=tmp_path / "log") as guard:
        guard(update)(model, optimizer, batch(0), 0.0)
    records = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [each["weights"] for each in records if each["type"] == "layers"] == [{"gain": 1.0}]
    assert guard.metrics()["skipped"] == 1


def test_the_loss_is_known_by_its_name():
    model, optimizer = made(Scale(), SGD)

    @(guard := ng.Guard(model, optimizer))
    def step():
        return 1.0, {"accuracy": 0.5, "train_loss": update(model, optimizer, batch(0), 1.0)}

    loss = step()[1]["train_loss"]
    assert guard.metrics()["loss"] == loss


def returning(model, optimizer, divisor):
    return model, optimizer, update(model, optimizer, batch(0), divisor)


def test_a_model_that_is_donated_and_returned_is_state_like_any_other():
    model, optimizer = made(Scale(), SGD)
    step, before = jax.jit(returning, donate_argnums=(0, 1)), values(model)
    with pytest.raises(TypeError, match="give the guard no model"):
        ng.Guard(model, optimizer)(step)(model, optimizer, 1.0)
    guard = ng.Guard(on_nonfinite="skip", rollbacks=1)
    for divisor in 1.0, 1.0, 0.0:
        model, optimizer, _ = guard(step)(model, optimizer, divisor)
    assert (values(model), guard.incidents[0].finding.code) == (before, "division-by-zero")


def test_what_cannot_be_guarded_is_refused():
    model, optimizer = made()
    with pytest.raises(TypeError, match="give the model too"):
        ng.Guard(optimizer=optimizer)
    with pytest.raises(TypeError, match="is no optimizer"):
        ng.Guard(model, optax.adam(0.1))
    with pytest.raises(ValueError, match="needs a torch optimizer"):
        ng.Guard(model, optimizer, sync=False)
    with pytest.raises(TypeError, match="above the jit"):
        nnx.jit(ng.Guard(model, optimizer)(update))(model, optimizer, batch(0))


def line(tx, model=None, **options):
    model = nnx.Sequential(linear(0), linear(1)) if model is None else model
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    guard = ng.Guard(model, optimizer, on_nonfinite="skip", **options)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda m: ((m(x) - x[:, :1]) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss

    return model, optimizer, guard, lambda x: float(guard(step)(model, optimizer, x))


def test_a_run_that_diverges_is_taken_back_and_its_rate_capped():
    _, optimizer, guard, step = line(optax.inject_hyperparams(optax.sgd)(0.02), rollbacks=2)
    losses = []
    for number in range(120):
        if number >= 60:
            optimizer.opt_state.hyperparams["learning_rate"][...] = jnp.float32(3)
        losses.append(step(batch(number)))
    (warning,) = guard.warnings
    assert (warning.finding.code, warning.finding.since) == ("diverged", 60)
    assert "Went back to step 50, and capped the learning rate at 0.02" in warning.outcome
    assert losses[-1] < losses[0] / 10


def test_a_rate_that_a_schedule_writes_is_not_said_to_be_capped():
    rate = optax.piecewise_constant_schedule(0.02, {60: 150.0})
    _, _, guard, step = line(optax.inject_hyperparams(optax.sgd)(rate), rollbacks=1)
    for number in range(63):
        step(batch(number))
    assert "cannot reach the learning rate" in guard.warnings[0].outcome


def test_an_outliers_update_is_dropped():
    model, optimizer, guard, step = line(optax.sgd(0.005), rollbacks=1)
    for number in range(40):
        step(batch(number))
    before = values(model, optimizer)
    step(batch(40) * 1000)
    assert (guard.warnings[0].finding.code, values(model, optimizer)) == ("outlier-batch", before)


@pytest.mark.parametrize("on_nonfinite", ["skip", "warn"])
def test_a_dump_has_the_weights_that_the_step_met(tmp_path, on_nonfinite):
    (model, optimizer), (other, _) = made(), made()
    options = {"on_nonfinite": on_nonfinite, "dump_dir": tmp_path, "dump_weights": True}
    step = ng.Guard(model, optimizer, **options)(lambda *args: compiled(model, optimizer, *args))
    step(batch(0))
    met = values(model)
    step(batch(1), (1.0, 0.0))
    (incident := ng.Incident.load(tmp_path)).restore(other)
    assert values(other) == met
    assert ng.explain(other, *incident.args).module == "blocks.1.scale"


class TestTrace:
    @pytest.mark.parametrize("kind", STEPS)
    def test_a_finding_has_the_modules_path(self, kind):
        (model, optimizer), step = made(), STEPS[kind]
        with pytest.raises(ng.NonFiniteError) as caught, ng.trace(model):
            [step(model, optimizer, batch(0), (1.0, divisor)) for divisor in (1.0, 2.0, 0.0)]
        finding = caught.value.finding
        assert (finding.module, finding.step) == ("blocks.1.scale", 2)
        assert finding.chain[-1].what.startswith(("reached blocks.0.", "reached norm."))
        assert nnx.graphdef(model) == nnx.graphdef(Net())

    def test_an_update_that_optax_leaves_out_does_no_harm(self):
        model = Scale()
        optimizer = nnx.Optimizer(model, optax.apply_if_finite(optax.sgd(0.1), 3), wrt=nnx.Param)
        with ng.trace(model) as trace:
            optimizer.update(model, nnx.grad(lambda m: m(batch(0), 0.0).sum())(model))
        assert (trace.finding, trace.first_origin.code) == (None, "division-by-zero")

    def test_the_path_starts_at_a_model_that_is_never_called_itself(self):
        def part(model, x):
            return model.blocks[1](x, 0.0)

        assert ng.explain(nnx.jit(part), Net(), batch(0)).module == "blocks.1.scale"

    def test_the_path_starts_at_a_model_that_the_step_has_merged(self):
        graph, state = nnx.split(Net())

        def part(state, x):
            model = nnx.merge(graph, state)
            return model.blocks[1](x, 0.0)

        assert ng.explain(jax.jit(part), state, batch(0)).module == "blocks.1.scale"

    def test_an_operation_outside_the_model_is_not_put_in_a_module_that_has_its_like(self):
        def loss_of(model, x):
            return (model.blocks[0](x, x[0, 0]) / (x[0, 0] * 0)).sum()

        step = nnx.jit(nnx.value_and_grad(loss_of))
        finding = ng.explain(step, Net(), batch(0))
        assert (finding.op, finding.module) == ("div", None)

    def test_no_path_starts_at_a_part_of_the_model(self):
        inner = nnx.remat(lambda block, x: block(x, 0.0))
        finding = ng.explain(nnx.jit(lambda model, x: inner(model.blocks[1], x)), Net(), batch(0))
        assert (finding.op, finding.module) == ("div", None)

    def test_a_function_that_serves_several_modules_is_put_in_the_one_that_called_it(self):
        shared = nnx.jit(lambda scale, x, divisor: scale(x, divisor))

        class Sharing(Block):
            def __call__(self, x, divisor):
                return shared(self.scale, x, divisor)

        model = Net()
        model.blocks = nnx.List([Sharing(0), Sharing(1)])
        step = nnx.jit(lambda model, *args: model(*args))
        assert ng.explain(step, model, batch(0), (1.0, 0.0)).module == "blocks.1"

    def test_a_bad_weight_is_named(self):
        model = Net()
        model.head.kernel[...] = jnp.full((4, 4), NAN)
        finding = ng.explain(nnx.jit(lambda model, x: model(x)), model, batch(0))
        assert (finding.code, "head.kernel" in finding.cause) == ("bad-weights", True)

    def test_trials_start_from_the_same_weights_and_leave_those_of_the_first_run(self):
        (model, optimizer), twin = made(Scale(), SGD), made(Scale(), SGD)
        x = batch(0)
        x[2] = NAN
        ng.explain(update, *twin, x, 1.0, level="warn")
        finding = ng.explain(update, model, optimizer, x, 1.0, level="warn", trials=True)
        assert finding.trials == {"repeat": False, "without-samples": True}
        assert values(model, optimizer) == values(*twin)


def test_an_audit_finds_the_row_in_eval_mode_and_leaves_the_model_as_it_was():
    model, batches = Net(), [batch(number) for number in range(3)]
    before = values(model)
    batches[1][2, 0] = NAN
    (result,) = ng.audit(model, iter(batches), verbose=False).values()
    assert result.bad_samples == {1: [2]}
    assert (values(model), model.norm.use_running_average) == (before, False)


def test_an_audit_names_the_module():
    step = nnx.jit(lambda model, x: model(x, (x[0, 0], 1.0)).mean())
    (result,) = ng.audit(Net(), iter([batch(0), batch(0) * 0]), step, verbose=False).values()
    assert (result.bad_batches, result.finding.module) == ([1], "blocks.0.scale")


def test_a_loss_that_the_step_only_adds_to_a_metric_is_checked():
    model, optimizer = made(Scale(), SGD)
    metrics, guard = nnx.MultiMetric(loss=nnx.metrics.Average("loss")), ng.Guard(model, optimizer)

    @nnx.jit
    def step(model, optimizer, metrics, offset):
        loss, gradients = nnx.value_and_grad(lambda m: m(-1.0, 1.0).sum() + jnp.log(offset))(model)
        metrics.update(loss=loss)
        optimizer.update(model, gradients)

    guard(step)(model, optimizer, metrics, 1.0)
    before = values(model, optimizer, metrics)
    assert guard.metrics()["loss"] == -4
    with pytest.raises(ng.NonFiniteError, match=r"reached metrics\.loss\.total"):
        guard(step)(model, optimizer, metrics, -1.0)
    assert values(model, optimizer, metrics) == before
    assert ng.explain(step, model, optimizer, metrics, -1.0).op == "log"


def test_an_audit_that_is_shown_nothing_is_not_clean():
    with pytest.raises(ValueError, match="nothing was checked"):
        ng.audit(Scale(), iter([batch(0)]), lambda model, x: None, verbose=False)
