import json
import pickle

import pytest
import torch
from torch import tensor
from torch.nn import functional

import nanguard as ng
from support import INF, NAN


def gradient(function, *values):
    x = tensor(values, requires_grad=True)
    return torch.autograd.grad(function(x).sum(), x)


CAUSES = {
    "the log of zero is -Inf, and 1 of its 2 inputs": lambda: tensor([0.0, 1]).log(),
    "0/0: 2 of its 2 divisors": lambda: torch.zeros(2) / torch.zeros(2),
    "division by zero": lambda: 1 / tensor([0.0]),
    "Inf - Inf": lambda: torch.full((2,), INF) - torch.full((2,), INF),
    "0 × Inf": lambda: torch.zeros(2) * -INF,
    "gradient of sqrt is infinite at 0": lambda: gradient(torch.sqrt, 0.0, 4.0),
    "gradient of acos is infinite at ±1": lambda: gradient(torch.acos, 1.0),
    "gradient of pow": lambda: gradient(lambda x: x**0.5, 0.0),
    "-2, is outside the domain of sqrt": lambda: tensor([-2.0]).sqrt(),
    "rounding is the likely reason": lambda: tensor([1.0000002]).asin(),
    "the edge of its domain": lambda: tensor([1.0]).atanh(),
    "outside the domain of xlogy": lambda: functional.kl_div(-torch.ones(1), -torch.ones(1)),
    "negative base": lambda: tensor([-2.0]) ** 0.3,
    "exp exceeds float16 above 11.1": lambda: tensor([12.0]).half().exp(),
    "value cast to it is 70000": lambda: tensor([7e4]).half(),
    "largest float16 is 65504": lambda: torch.full((300,), 300.0).half().sum(),
    "epsilon of 1e-12": lambda: functional.normalize(torch.zeros(1, 2).half()),
    "1 fully masked row of 2": lambda: tensor([[0, 1], [-INF, -INF]]).softmax(-1),
    "the mean of nothing": lambda: torch.ones(0, 3).mean(),
    "ignored index, -100": lambda: functional.cross_entropy(torch.ones(1, 2), tensor([-100])),
    "single value": lambda: torch.ones(1).var(),
    "first in sample 1": lambda: tensor([[1, 2], [NAN, 3]]) * 2,
    "given as a value": lambda: torch.ones(2).masked_fill(tensor([True, False]), NAN),
    "no cause is certain": lambda: torch.special.airy_ai(tensor([-1e30])),
}
WORDS_BY_CODE = {
    "log-of-zero": ["the log of zero"],
    "division-by-zero": ["0/0", "division by zero"],
    "inf-arithmetic": ["Inf - Inf", "0 × Inf"],
    "infinite-gradient": ["gradient of"],
    "outside-domain": ["outside the domain", "rounding", "xlogy", "negative base"],
    "edge-of-domain": ["edge of its domain"],
    "overflow": ["float16", "cast to it"],
    "epsilon-underflow": ["epsilon"],
    "masked-row": ["masked row"],
    "too-few-values": ["mean of nothing", "ignored index", "single value"],
    "bad-input": ["first in sample"],
    "given-as-value": ["given as a value"],
    "unknown": ["no cause"],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cause", CAUSES)
def test_the_cause_is_worked_out_from_the_operands(cause):
    finding = ng.explain(CAUSES[cause])
    assert cause in finding.cause
    assert finding.hint
    assert any(words in cause for words in WORDS_BY_CODE[finding.code])


def test_a_finding_that_was_stored_without_a_code_has_an_unknown_one():
    data = json.loads(ng.explain(CAUSES["division by zero"]).to_json())
    assert data.pop("code") == "division-by-zero"
    assert ng.Finding.from_json(data).code == "unknown"


def test_a_large_in_place_op_is_explained_from_its_figures():
    finding = ng.explain(lambda: torch.arange(200_000.0).log_())
    assert "1 of its 200,000 inputs is exactly 0" in finding.cause


def test_the_chain_runs_from_the_origin_to_the_harm(marked):
    def program():
        big = tensor([1.0, 100.0]).exp()  # here
        return big / big.sum()  # turns

    finding = ng.explain(program)
    assert [(event.op, event.line) for event in finding.chain[:2]] == [
        ("exp", marked()),
        ("div", marked("# turns")),
    ]
    assert (finding.inputs[0].max, finding.output.num_inf, finding.output.first_bad) == (
        100,
        1,
        (1,),
    )
    assert "exp(100) = inf" in str(finding)
    assert "big = tensor([1.0, 100.0]).exp()" in str(finding)


@pytest.mark.parametrize(("part", "op"), [(slice(0, 1), "log"), (slice(1, 2), "sqrt")])
def test_two_origins_in_one_tensor_are_told_apart(part, op):
    def program():
        joined = torch.cat([tensor([-1.0]).log(), tensor([-1.0]).sqrt()])
        return (joined.flip(0) * 2).flip(0)[part].sum()

    finding = ng.explain(program)
    assert (finding.op, finding.candidates) == (op, ())


def test_where_several_origins_are_possible_they_are_listed():
    def program():
        first = tensor([-1.0]).log()
        return first + tensor([-1.0]).sqrt()

    finding = ng.explain(program)
    assert (finding.op, [event.op for event in finding.candidates]) == ("log", ["sqrt"])
    assert "or from" in str(finding)


def test_a_finding_is_immutable_and_survives_json_and_pickle():
    finding = ng.explain(CAUSES["1 fully masked row of 2"])
    data = json.loads(finding.to_json(), parse_constant=pytest.fail)
    assert (data["version"], data["op"], data["output"]["num_nan"]) == (1, "softmax", 2)
    assert ng.Finding.from_json(finding.to_json()) == finding == pickle.loads(pickle.dumps(finding))
    with pytest.raises(AttributeError):
        finding.op = "other"
    with pytest.raises(ValueError, match="line"):
        ng.Finding.from_json({**data, "line": "7"})
