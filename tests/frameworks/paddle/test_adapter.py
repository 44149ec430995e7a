import numpy as np
import paddle
import pytest

import nanguard as ng
from support import INF, NAN, assert_stats, values


def as_numpy(t):
    return t.numpy() if t.is_complex() else t.astype("float32").numpy()


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_dtypes(name):
    t = paddle.to_tensor(values((5, 7), ((3, 2), NAN)), stop_gradient=False).astype(name)
    assert ng.stats(t).dtype == name
    assert_stats(ng.stats(t), as_numpy(t))
    assert (ng.all_finite(t), ng.all_finite(t[:3])) == (False, True)
    result, found = ng.unscale(t, 2.0)
    assert (result.dtype, found) == (t.dtype, True)
    np.testing.assert_allclose(as_numpy(result), as_numpy(t) / 2, atol=1e-7)


@pytest.mark.parametrize(
    "view",
    [lambda t: t.T, lambda t: t[1:, ::2], lambda t: t[::-1], lambda t: t[3, 2], lambda t: t[:0]],
)
def test_layouts(view):
    array = values((5, 7), ((3, 2), NAN), ((1, 6), INF))
    assert_stats(ng.stats(view(paddle.to_tensor(array))), view(array))


def test_selected_rows_are_their_values():
    model = paddle.nn.Embedding(9, 2, sparse=True)
    weights = paddle.to_tensor([[4.0, 4.0], [4.0, NAN], [INF, 4.0]])
    (model(paddle.to_tensor([7, 5, 2])) * weights).sum().backward()
    gradient = model.weight.grad
    assert gradient.is_selected_rows()
    stats = ng.scan(model).bad["weight.grad"]
    assert (stats.shape, stats.numel, stats.first_bad) == ((9, 2), 6, (2, 0))
    result, _ = ng.unscale(gradient, 4.0)
    assert (result.is_selected_rows(), result.rows()) == (True, [7, 5, 2])
    assert ng.unscale_(model, 2.0)
    assert (result.numpy()[0].tolist(), model.weight.grad.numpy()[0].tolist()) == ([1, 1], [2, 2])


@pytest.mark.parametrize("convert", [lambda t: t.to_sparse_coo(2), lambda t: t.to_sparse_csr()])
def test_a_sparse_tensor_is_its_values(convert):
    array = np.triu(values((4, 6), ((2, 5), INF)))
    t = convert(paddle.to_tensor(array))
    assert ng.stats(t).first_bad == (2, 5)
    np.testing.assert_array_equal(ng.unscale(t, 4.0)[0].to_dense().numpy(), array / 4)
    assert ng.unscale_(t, 2.0)
    np.testing.assert_array_equal(t.to_dense().numpy(), array / 2)


def test_layers_and_optimizers():
    model = paddle.nn.Sequential(paddle.nn.Linear(3, 4))
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    model(paddle.ones([2, 3])).sum().backward()
    optimizer.step()
    assert list(ng.scan(model)) == ["0.weight", "0.weight.grad", "0.bias", "0.bias.grad"]
    assert not ng.unscale_(model, 2.0)
    assert not ng.unscale_(optimizer, 4.0)
    assert model[0].bias.grad.tolist() == [0.25] * 4
    with pytest.raises(ValueError, match="parameter"):
        ng.unscale_(model.parameters(), 2.0)
    model(paddle.full([2, 3], NAN)).sum().backward()
    assert ng.scan(optimizer).ok
    optimizer.step()
    assert any("moment1" in name for name in ng.scan(optimizer).bad)


def test_a_freed_or_lazy_tensor_is_never_clean():
    freed = paddle.ones([3])
    freed._clear_data()
    with paddle.LazyGuard():
        lazy = paddle.nn.Linear(2, 2)
    for x in (freed, lazy):
        with pytest.raises(TypeError, match="no memory"):
            ng.all_finite(x)


def test_recurrent_layers_can_be_checked():
    assert ng.scan([paddle.nn.LSTM(2, 2), paddle.nn.GRU(2, 2)]).ok


def test_a_layer_is_read_with_its_unregistered_tensors():
    model, hidden = paddle.nn.LSTM(2, 2), paddle.nn.Linear(2, 1)
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    model.max_norm, model.hidden = float("inf"), [hidden]
    (hidden(model(paddle.ones([1, 1, 2]))[0]).sum() * 8).backward()
    with pytest.raises(TypeError, match=r"whether to scale 'hidden\.0\.weight\.grad'"):
        ng.unscale_(model, 8.0)
    assert not ng.unscale_([model, hidden], 8.0)
    assert hidden.bias.grad.item() == 1
    optimizer.step()
    assert ng.all_finite([model, optimizer])
    (rate,) = ng.scan(optimizer).keys() - optimizer.state_dict().keys()
    assert "learning_rate" in rate
    model.cache = {"keys": [paddle.to_tensor([float("nan")])]}
    assert list(ng.scan(model).bad) == ["cache.keys.0"]
    shift = paddle.to_tensor([float("nan")])
    hidden.register_forward_post_hook(lambda layer, args, output: output + shift)
    assert list(ng.scan(hidden).bad) == ["hooks.0.shift"]
