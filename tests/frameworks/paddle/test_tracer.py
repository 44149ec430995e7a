import numpy as np
import paddle
import pytest

import nanguard as ng
from support import NAN, enabled_paddle_scaler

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


def test_paddle_ops_on_lists_and_static_functions_run():
    def program(scale):
        x = paddle.to_tensor(np.full((1, 2, 2), scale, np.float32), stop_gradient=False)
        static = paddle.jit.to_static(paddle.nn.Linear(2, 2))
        joined = paddle.concat([x.sqrt(), paddle.stack([static(x[0])])])
        paddle.nn.LSTM(2, 2)(joined)[0].sum().backward()
        return x.grad

    assert ng.explain(program, 1.0) is None
    assert ng.explain(program, 0.0).op == "sqrt"


@pytest.mark.parametrize("code", ["bad-optimizer-state", "bad-learning-rate"])
def test_an_optimizers_own_fault(code):
    model = paddle.nn.Linear(2, 1)
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    model(paddle.ones([1, 2])).sum().backward()
    optimizer.step()
    if code == "bad-learning-rate":
        optimizer.set_lr(NAN)
    else:
        next(x for name, x in optimizer.state_dict().items() if "moment1" in name).scale_(NAN)
    assert ng.explain(lambda: optimizer.step()).code == code
