"""Uses nanguard once for each private name of a framework, with that name hidden from it.

It prints a line of JSON for each. A name is hidden and not deleted, because the framework needs
it too. Each try is a fork, so that the frameworks are imported only once.

Given names after the framework's, it tries those alone, on torch's simulated device.
"""

import importlib
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch
import torch._dynamo

FRAMEWORK, *ON_DEVICE = sys.argv[1:]
importlib.import_module(FRAMEWORK)
if ON_DEVICE:
    sys.path.append(str(Path(__file__).parents[1]))
    from support import simulated_device


def with_torch(ng):
    def train(guarded):
        model = torch.nn.Sequential(
            torch.nn.Embedding(4, 2, sparse=True), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1)
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler("cpu", 4.0, enabled=guarded == "scaled")
        guard = ng.Guard({"net": model}, optimizer, on_nonfinite="skip")

        @guard
        def step(sign):
            optimizer.zero_grad()
            scaler.scale((model(torch.arange(4)).exp().mean() * sign).sqrt()).backward()
            scaler.step(optimizer)
            scaler.update()

        states = []
        for sign in 1.0, -1.0, 1.0:
            step(torch.tensor(sign))
            states.append([each.tolist() for each in model.state_dict().values()])
        assert states[0] == states[1] != states[2]
        assert ng.all_finite(model.state_dict())
        (incident,) = guard.incidents
        return str(incident) if incident.finding is None else incident.finding

    sparse = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 1.0, torch.nan], check_invariants=True)
    assert ng.stats(sparse).first_bad == (2,)
    assert not ng.all_finite(torch.nn.ParameterList([torch.tensor(torch.inf)]))
    assert not ng.unscale_(gradient := torch.ones(2), 2.0)
    assert gradient.tolist() == [0.5, 0.5]
    return [train("plain"), train("scaled"), ng.explain(lambda: (-torch.ones(2)).sqrt() + 1)]


def with_device(ng):
    tensors = [torch.full((1000,), 8.0).to("sim", dtype) for dtype in (torch.float32, torch.half)]
    assert not ng.unscale_(tensors, 2.0)  # The operators check themselves, which reads more.
    with simulated_device.measuring() as traffic:
        assert ng.all_finite(tensors)
        tensors[0][-1:].fill_(torch.nan)
        assert not ng.all_finite(tensors)
        assert ng.unscale_(tensors, torch.tensor(2.0).to("sim"))
        assert ng.stats(tensors[0]).first_bad == (999,)
    assert traffic.bytes < 1000
    assert [each[0].item() for each in tensors] == [2, 2]
    return []


def with_jax(ng):
    jnp, jit = sys.modules["jax"].numpy, sys.modules["jax"].jit
    guard, function = ng.Guard(on_nonfinite="skip"), jit(lambda state, x: state + jnp.sqrt(x))
    assert guard(function)(jnp.ones(2), -1.0).tolist() == [1, 1]
    assert not ng.all_finite({"x": function(1.0, -1.0)})
    return [guard.incidents[0].finding, ng.explain(function, 1.0, -1.0)]


def with_paddle(ng):
    paddle = sys.modules["paddle"]
    model = paddle.nn.Sequential(paddle.nn.BatchNorm1D(2), paddle.nn.Linear(2, 1))
    optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())
    guard = ng.Guard(model, optimizer, on_nonfinite="skip")

    @guard
    def step(sign):
        optimizer.clear_grad()
        (model(paddle.rand([4, 2])).exp().mean() * sign).sqrt().backward()
        optimizer.step()

    states = []
    for sign in 1.0, -1.0, 1.0:
        step(sign)
        states.append([each.tolist() for each in model.parameters()])
    assert states[0] == states[1] != states[2]
    assert ng.all_finite([model, optimizer])
    assert not ng.all_finite(paddle.to_tensor([np.nan]))
    return [guard.incidents[0].finding, ng.explain(lambda: (-paddle.ones([2])).sqrt() + 1)]


def with_numpy(ng):
    x = -np.ones(2)
    return [ng.explain(lambda: np.sqrt(x))]


def try_without(hidden):
    from nanguard.base import private

    resolve, read, last = private.resolve, private.read, hidden.rpartition(".")[2]

    def refuse(*_):
        raise AttributeError(hidden)

    # A name that has two homes is hidden in both.
    own = hidden.partition(":")[2]
    private.resolve = lambda path: (refuse if path.partition(":")[2] == own else resolve)(path)
    private.read = lambda owner, name: (refuse if not own and name == last else read)(owner, name)

    import nanguard as ng

    other = with_numpy if FRAMEWORK == "torch" else with_torch
    use = with_device if ON_DEVICE else globals()[f"with_{FRAMEWORK}"]
    with warnings.catch_warnings(record=True, action="always") as heard:
        findings, others = use(ng), other(ng)
    return {
        "messages": [str(w.message) for w in heard if str(w.message).startswith("nanguard")],
        "findings": [[getattr(each, "op", None), str(each)] for each in findings],
        "others": [each.op for each in others],
    }


def in_a_fork(function):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            result = function()
        except BaseException:
            result = {"error": traceback.format_exc()}
        with os.fdopen(writing, "w") as pipe:
            json.dump(result, pipe)
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        result = json.load(pipe)
    os.waitpid(child, 0)
    return result


def listed():
    return importlib.import_module(f"nanguard.frameworks.{FRAMEWORK}.compat").NAMES.listed


for name in in_a_fork(listed):
    if ON_DEVICE and name not in ON_DEVICE:
        continue
    print(json.dumps({"name": name, **in_a_fork(lambda name=name: try_without(name))}), flush=True)
