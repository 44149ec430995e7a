import warnings

import numpy as np
import paddle
import pytest

import nanguard as ng
from support import INF, NAN, enabled_paddle_scaler

pytestmark = pytest.mark.filterwarnings("ignore")


class Root(paddle.nn.Layer):
    def forward(self, x):
        return x.sqrt()


def train(model, value):
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    model(paddle.full([1, 2], value)).sum().backward()
    optimizer.step()


@pytest.mark.parametrize(("value", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_paddle_op_layer_and_line(value, phase):
    ones = paddle.nn.initializer.Constant(1)
    model = paddle.nn.Sequential(("fc", paddle.nn.Linear(2, 2, ones)), ("root", Root()))
    finding = ng.explain(train, model, value)
    assert (finding.op, finding.phase, finding.module) == ("sqrt", phase, "root")
    assert finding.line == Root.forward.__code__.co_firstlineno + 1
    assert ng.all_finite(model.parameters())


def test_paddle_optimizer_input_and_operators():
    assert ng.explain(train, paddle.nn.Linear(2, 2), 1e30).phase == "optimizer"
    assert ng.explain(lambda: paddle.to_tensor([1, NAN])[1:] + 1).phase == "input"
    assert "division by zero" in ng.explain(lambda: 1 / paddle.zeros([2])).cause
    assert ng.explain(lambda: paddle.zeros([2]).log_()).op == "log_"


@pytest.mark.filterwarnings("error:nanguard")
def test_paddles_scaler_skips_overflows_which_count_as_steps(monkeypatch):
    def program(last):
        scaler = enabled_paddle_scaler(monkeypatch, init_loss_scaling=2.0**127)
        weight = paddle.create_parameter([1], "float32", is_bias=True)  # It starts at 0.
        optimizer = paddle.optimizer.SGD(1e-3, [weight])
        for step in range(6):
            offset = paddle.to_tensor(last if step == 5 else 1.0).log()
            scaler.scale((weight * 8).sum() + offset).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
        assert scaler.state_dict()["scale"] == 2.0**124

    assert ng.explain(program, 1.0) is None
    finding = ng.explain(program, 0.0)
    assert (finding.op, finding.step) == ("log", 5)


def test_paddle_is_left_as_it_was():
    def program():
        paddle.seed(0)
        model = paddle.nn.Sequential(
            paddle.nn.Linear(2, 4), paddle.nn.Dropout(), paddle.nn.LayerNorm(4)
        )
        train(model, 1.0)
        return [each.tolist() for each in model.parameters()]

    before = dict(vars(paddle._C_ops)), dict(vars(paddle.Tensor))
    with ng.trace():
        traced = program()
    assert (dict(vars(paddle._C_ops)), dict(vars(paddle.Tensor))) == before
    assert traced == program()


def test_numpy_tells_a_harmless_event_from_the_harmful_one(marked):
    def program(x):
        bad = np.sqrt(x - 1)  # here
        safe = np.where(x > 1, np.log(x - 2), 0)
        return bad + safe.sum()

    finding = ng.explain(program, np.array([0.0, 1, 3]))
    assert (finding.op, finding.line, finding.candidates) == ("sqrt", marked(), ())


def test_numpy_lists_candidates_when_it_cannot_tell():
    def program(x):
        np.log(x)
        return np.sqrt(x).sum()

    finding = ng.explain(program, np.array([-1.0, 1]))
    assert (finding.op, [event.op for event in finding.candidates]) == ("sqrt", ["log", "input"])


def test_numpy_operands_with_side_effects_are_not_evaluated_again():
    items = [np.zeros(2), np.zeros(2)]
    assert "log of zero" in ng.explain(lambda: np.log(items.pop())).cause
    assert len(items) == 1


def test_numpy_warnings_and_errors_stay_as_the_program_set_them():
    def program(mode):
        with np.errstate(all=mode):
            return np.zeros(1) / 0

    for mode, count in [("warn", 1), ("ignore", 0)]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert ng.explain(program, mode).op == "divide"
        assert [each.filename for each in caught] == [__file__] * count
    with pytest.raises(FloatingPointError, match="invalid value"):
        ng.explain(program, "raise")


def test_numpy_data_that_was_bad_already_and_masks():
    assert ng.explain(lambda x: x * 2, np.array([1, NAN])).phase == "input"
    assert ng.explain(lambda x: x * 2, np.array([0, -INF])) is None


def test_paddle_ops_on_lists_and_static_functions_run():
    def program(scale):
        x = paddle.to_tensor(np.full((1, 2, 2), scale, np.float32), stop_gradient=False)
        static = paddle.jit.to_static(paddle.nn.Linear(2, 2))
        joined = paddle.concat([x.sqrt(), paddle.stack([static(x[0])])])
        paddle.nn.LSTM(2, 2)(joined)[0].sum().backward()
        return x.grad

    assert ng.explain(program, 1.0) is None
    assert ng.explain(program, 0.0).op == "sqrt"


def test_numpy_settings_can_be_put_back():
    with ng.trace(), pytest.warns(RuntimeWarning, match="divide"):  # noqa: PT031
        np.seterr(**np.seterr(all="ignore"))
        np.log(np.zeros(1))
