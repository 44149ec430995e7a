"""Each kind of fault gets its code in every framework, and its hint cures it.

The expected codes and words are model-labelled, from the mathematics of each op.
"""

import gc
import math
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.scipy import special
from torch import linalg, nn, tensor
from torch.nn import functional

import nanguard as ng
from support import INF

pytestmark = pytest.mark.filterwarnings("ignore")

RANK_ONE = np.ones((3, 3), "float32")
WITH_ZERO_PIVOT = np.float32([[1, 2], [0, 0]])
INDEFINITE = np.float32([[1, 2], [2, 1]])  # Its eigenvalues are -1 and 3.
TWICE_TWO = np.diag(np.float32([2, 5, 2]))
LOUD = np.int16([200, 3])  # 200² = 40,000, which int16 holds as -25,536.
HALVES = np.zeros(2, "float16")


def gradient(function, x):
    x = torch.as_tensor(x).requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)


def negative_variance():
    layer = nn.BatchNorm1d(2).eval()
    layer.running_var[1] = -3
    return layer(torch.ones(4, 2))


def numpy_epsilon():
    length = np.sqrt(HALVES) + 1e-8
    return HALVES / length


CASES = {
    "index-out-of-range": {
        "index 3 .* axis 0, of size 3": lambda: jnp.take(jnp.ones(3), jnp.array([1, 3])),
        "index 7 .* axis 1, of size 4": lambda: jnp.take(jnp.ones((9, 4)), jnp.array([7]), axis=1),
        "given as -100": lambda: jnp.take_along_axis(RANK_ONE, jnp.array([[0], [-100], [1]]), 1),
        "index 5 ": lambda: jax.vmap(jnp.take)(RANK_ONE, jnp.array([0, 5, 9])),
    },
    "singular-matrix": {
        "rank is 1, not 3": tensor(RANK_ONE).logdet,
        r"matrix at \[1\] is": torch.stack([torch.eye(3), tensor(RANK_ONE)]).logdet,
        "3×3 matrix is singular": lambda: jnp.linalg.inv(RANK_ONE),
        "determinant is 0": lambda: jnp.linalg.slogdet(RANK_ONE)[1] * 0,
        r"has 0 at \[1, 1\]": lambda: jax.scipy.linalg.solve_triangular(
            WITH_ZERO_PIVOT, INDEFINITE
        ),
        r"0 at \[1, 1\]": lambda: (
            torch.triangular_solve(1 - torch.eye(2), tensor(WITH_ZERO_PIVOT)).solution
        ),
    },
    "not-positive-definite": {"from -1 to 3$": lambda: jnp.linalg.cholesky(INDEFINITE)},
    "repeated-eigenvalues": {
        "singular values 1 and 2": lambda: gradient(lambda x: linalg.svd(x).U, TWICE_TWO),
        "eigenvalues 0 and 1": lambda: gradient(lambda x: linalg.eigh(x)[1], TWICE_TWO),
        "eigenvalues 0 and 1 ": lambda: jax.grad(lambda x: jnp.linalg.eigh(x)[1].sum())(TWICE_TWO),
        "a singular value is 0": lambda: gradient(
            lambda x: linalg.svd(x, full_matrices=False).U, np.float32([[1, 0], [0, 0], [0, 0]])
        ),
    },
    "edge-of-domain": {
        "lgamma has a pole at -2": tensor([0.5, -2.0]).lgamma,
        "digamma has a pole at -1": lambda: special.digamma(jnp.array([1.0, -1.0])),
        "mvlgamma has a pole at 0.5": lambda: tensor([0.5]).mvlgamma(2),
        "zeta is infinite at 1": lambda: torch.special.zeta(tensor([1.0]), tensor([2.0])),
        "ndtri is infinite at 1": lambda: torch.special.ndtri(tensor([1.0])),
    },
    "outside-domain": {
        r"ndtri \(from 0 to 1\)": lambda: torch.special.ndtri(tensor([2.0])),
        "second input, -1, .* igamma": lambda: special.gammainc(2.0, jnp.array([-1.0])),
        "third input, 1.5, .* betainc": lambda: special.betainc(1.0, 2.0, jnp.array([1.5])),
        "running variance, .* -3": negative_variance,
        "determinant is negative": lambda: tensor(INDEFINITE).logdet(),
        "a negative input, -100,": lambda: (tensor(LOUD[:1]) * -1 + 100).float().sqrt(),
    },
    "division-by-zero": {
        "^division by zero": lambda: tensor([1.0]) // 0,
        "^division by zero:": lambda: jnp.ones(1) % 0,
        "^division by zero: its": lambda: RANK_ONE % 0,
        "^division by zero: its divisor": lambda: RANK_ONE // 0,
        "eps is 0": lambda: functional.layer_norm(torch.ones(1, 2), [2], eps=0.0),
    },
    "too-few-values": {
        "n - ddof": lambda: jnp.var(jnp.ones(1), ddof=1),
        "single value": lambda: jax.jit(lambda x: x.std(0, ddof=1))(jnp.ones((1, 3))),
        "mean of nothing": lambda: jnp.ones(0).mean(),
        "2 values are too few": lambda: tensor([1.0, 2.0]).var(correction=2),
    },
    "integer-overflow": {
        "pow .* overflows int16": lambda: (tensor(LOUD) ** 2).float().mean().sqrt(),
        "mul .* overflows int16": lambda: (tensor(-LOUD) * tensor(-LOUD)).float().log(),
        "overflows int16": lambda: jnp.sqrt(jnp.square(LOUD).astype("float32")),
        "mul .* int16": lambda: jax.jit(lambda x: jnp.sqrt((x * x).astype("float32")))(LOUD),
        r"LOUD \* LOUD": lambda: np.sqrt((LOUD * LOUD).astype("float32")),
    },
    "epsilon-underflow": {
        "epsilon of 1e-08": numpy_epsilon,
        "epsilon of 1e-12": lambda: np.log(np.maximum(HALVES, 1e-12)),
        "divisor, 1e-09": lambda: torch.ones(1).half() / 1e-9,
    },
    "masked-row": {
        "fully masked": lambda: jax.nn.log_softmax(jnp.full(3, -INF)),
        "fully masked row": lambda: (
            torch.distributions.Categorical(
                logits=tensor([[0, 1], [-INF, -INF]]), validate_args=False
            ).logits
        ),
    },
    "inf-arithmetic": {
        "^-Inf - -Inf$": lambda: torch.full((2,), -INF) - torch.full((2,), -INF),
        "-Inf - -Inf$": lambda: jnp.array([[0, -INF]]) - jnp.full((1, 1), -INF),
    },
    "unknown": {"no cause": lambda: torch.special.airy_ai(tensor([-1e30]))},
}


@pytest.mark.parametrize(("code", "words"), [(c, words) for c in CASES for words in CASES[c]])
def test_a_fault_gets_the_code_of_its_kind(code, words):
    finding = ng.explain(CASES[code][words])
    assert finding.code == code
    assert re.search(words, finding.cause)
    assert "float64" not in finding.hint


def test_a_fault_in_paddle_gets_the_code_of_its_kind():
    paddle = pytest.importorskip("paddle")
    given = paddle.to_tensor

    def backward(function, values):
        x = given(np.float32(values), stop_gradient=False)
        function(x).sum().backward()
        return x.grad

    loud = given([50_000], "int32")
    cases = [
        ("division-by-zero", "1 of its 3 factors", lambda: backward(paddle.prod, [2, 0, 3])),
        ("division-by-zero", "divisor", lambda: given([1.0]) % 0),
        ("division-by-zero", "divisor", lambda: given([1.0]) // given([0.0])),
        ("too-few-values", "single value", given([1.0]).var),
        ("edge-of-domain", "pole at 0", lambda: backward(paddle.lgamma, [1, 0])),
        ("singular-matrix", "rank is 1", lambda: paddle.linalg.slogdet(given(RANK_ONE))[1] * 0),
        ("integer-overflow", "int32", lambda: (loud * loud).astype("float32").sqrt()),
        (
            "repeated-eigenvalues",
            "repeated, at 2",
            lambda: backward(lambda x: paddle.linalg.eigh(x)[1], TWICE_TWO),
        ),
    ]
    for code, words, program in cases:
        finding = ng.explain(program)
        assert (finding.code, words in finding.cause) == (code, True), finding


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_integers_leave_no_gap_in_a_trace():
    x = torch.nested.nested_tensor([torch.ones(n, dtype=torch.int32) for n in (1, 2)])
    with ng.trace() as trace:
        assert (x + x * x).unbind()[1].tolist() == [2, 2]
    assert not trace.untraced


def test_a_sum_of_torchs_integers_that_wraps_around():
    x = torch.tensor([20_000], dtype=torch.int16)
    assert ng.explain(lambda: (x + x).float().sqrt()).code == "integer-overflow"
    assert ng.explain(lambda: x.add(x // 2, alpha=-3).float().sqrt()).code == "outside-domain"


@pytest.mark.parametrize("name", ["torch", "jax.numpy", "paddle"])
def test_integers_that_are_truly_negative_are_not_said_to_have_wrapped(name):
    library = pytest.importorskip(name)
    make = getattr(library, "to_tensor", None) or library.asarray
    x = make(np.int32([3, 5]))

    def program():
        negative = (-2) ** x + (x * -1) ** 3 + (-x) * x + (x + -9)
        return library.sqrt(make(np.asarray(negative, "float32")))

    assert ng.explain(program).code == "outside-domain"


def test_an_input_that_is_kept_for_paddles_gradient_is_let_go_after_it():
    paddle = pytest.importorskip("paddle")
    array = np.ones(3, "float32")
    alive, x = weakref.ref(array), paddle.from_dlpack(array)
    x.stop_gradient = False
    with ng.trace():
        loss = paddle.prod(x)
        loss.backward()
        del array, x
    gc.collect()
    assert (alive(), float(loss)) == (None, 1)


def test_the_jitter_in_a_hint_cures_a_kernel_matrix():
    grid = np.linspace(-3, 3, 100, dtype="float32")
    gram = np.exp(-0.5 * (grid[:, None] - grid) ** 2)
    finding = ng.explain(jnp.linalg.cholesky, gram)
    assert (finding.code, "float64" in finding.hint) == ("not-positive-definite", True)
    jitter = float(re.search(r"1e-\d+", finding.hint)[0])
    assert jitter < 1e-3
    assert ng.all_finite(jnp.linalg.cholesky(gram + jitter * jnp.eye(100)))


def test_float64_is_not_offered_for_a_matrix_that_is_exactly_singular():
    hint = ng.explain(jnp.linalg.cholesky, RANK_ONE).hint
    assert ("jitter" in hint, "float64" in hint) == (True, False)


def test_a_regular_matrix_is_not_called_singular_when_its_solution_overflows():
    matrix, right = torch.eye(2) * 1e-20, torch.full((2, 1), 1e30)
    assert ng.explain(linalg.solve, matrix, right).code == "overflow"


def test_a_label_equal_to_the_number_of_classes():
    optax = pytest.importorskip("optax")
    loss = jax.jit(optax.softmax_cross_entropy_with_integer_labels)
    finding = ng.explain(loss, jnp.zeros((3, 4)), jnp.array([1, 4, 2]))
    assert (finding.code, finding.values[:6]) == ("index-out-of-range", "at [1,")
    assert "from 0 to 3" in finding.hint


def test_the_backward_of_eigh_is_named_in_jax():
    assert ng.explain(CASES["repeated-eigenvalues"]["eigenvalues 0 and 1 "]).op == "eigh"


@pytest.mark.parametrize("library", [torch, jnp, np], ids=lambda each: each.__name__)
def test_the_heading_the_cause_and_the_values_are_of_one_element(library):
    x = library.asarray([0.0, -1.0, -5.0])
    finding = ng.explain(library.log, x)
    assert (finding.kind, finding.values) == ("NaN", "at [1], log(-1) = nan")
    assert finding.cause.startswith("a negative input, -1, ")


def test_the_element_that_does_the_harm_is_the_one_that_is_explained():
    finding = ng.explain(lambda: tensor([-1.0, 0.0]).log()[1:] * 0)
    assert (finding.kind, finding.code) == ("-Inf", "log-of-zero")
    assert finding.values == "at [1], log(0) = -inf"


@pytest.mark.parametrize("name", ["exp", "exp2", "cosh", "sinh"])
def test_the_threshold_of_an_exponential_is_where_it_overflows(name):
    finding = ng.explain(getattr(torch, name), tensor([1.0, 200.0, 300.0]))
    edge = float(re.search(r"above ([\d.]+),", finding.cause)[1])
    below, above = (float(getattr(np, name)(edge + step)) for step in (-0.1, 0.1))
    assert below < float(np.finfo("float32").max) < above
    assert "is 200 (others reach 300)" in finding.cause


def test_an_overflow_of_float32_is_not_answered_with_a_wider_type():
    big = torch.full((2, 2), 1e30)
    for program in lambda: big @ big, lambda: big.double().square().float(), big.prod:
        finding = ng.explain(program)
        assert (finding.code, "float" in finding.hint) == ("overflow", False)


def test_only_a_models_forward_pass_in_float16_is_sent_to_the_plan():
    layer, x = nn.Linear(2, 1).half(), torch.full((1, 2), 300.0).half()
    nn.init.constant_(layer.weight, 300)
    hint = ng.explain(layer, x).hint
    assert all(word in hint for word in ("nanguard.torch.plan_float16", "bfloat16", "float32"))
    for program in lambda: x * x, lambda: gradient(lambda y: layer(y) * 300, x * 0):
        assert "plan_float16" not in ng.explain(program).hint


def test_a_divisor_that_bfloat16_may_have_rounded_away_is_sent_to_float32():
    def corrected(dtype):
        return 1 / (1 - tensor([0.999], dtype=dtype))

    assert "compute it in float32" in ng.explain(corrected, torch.bfloat16).hint
    assert math.isclose(corrected(torch.float32).item(), 1000, rel_tol=1e-3)


def test_a_row_with_inf_is_not_taken_for_the_masked_row_after_it():
    scores = torch.zeros(2, 2)
    first, second = tensor([[True, False], [False, False]]), tensor([[False], [True]])
    finding = ng.explain(
        lambda: scores.masked_fill(first, INF).masked_fill(second, -INF).softmax(1)
    )
    assert finding.values.startswith("at [0, ")
    assert finding.code == "inf-arithmetic"


def test_a_token_that_is_both_forced_and_banned():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=9, n_embd=4, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=2, pad_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    options = {"max_new_tokens": 1, "forced_eos_token_id": 2, "begin_suppress_tokens": [2]}
    finding = ng.explain(lambda: model.generate(tensor([[1, 5]]), do_sample=True, **options))
    assert finding.code == "masked-row"
    assert "both forced and banned" in finding.hint


def test_a_batch_whose_classes_all_have_no_weight():
    weights, labels = torch.tensor([0.0, 1.0]), torch.tensor([0, 0])
    finding = ng.explain(torch.nn.functional.cross_entropy, torch.ones(2, 2), labels, weights)
    assert (finding.code, "class weights" in finding.cause) == ("too-few-values", True)


@pytest.mark.parametrize(
    ("op", "values", "dtype", "says", "does_not_say"),
    [
        ("acos", [1.0156], "bfloat16", "rounding is the likely reason", "hide"),
        ("log", [0.004, -0.006], "float64", "if it is a difference", "likely"),
        ("sqrt", [-0.25], "float32", "if it is a difference", "hide"),
        ("acos", [1.5], "float32", "would only hide", "rounding"),
    ],
)
def test_rounding_is_claimed_by_the_dtypes_precision(op, values, dtype, says, does_not_say):
    finding = ng.explain(getattr(torch, op), torch.tensor(values, dtype=getattr(torch, dtype)))
    assert says in finding.cause + finding.hint
    assert does_not_say not in finding.cause + finding.hint


def test_the_gradient_of_eigh_where_jax_rounds_its_divisor_away():
    slope = jax.grad(lambda x: jnp.linalg.eigh(x)[1].sum())
    if np.isfinite(slope(huge := np.diag(np.float32([1e9, 2e9, 3e9])))).all():
        pytest.skip("this JAX has another formula")
    finding = ng.explain(slope, huge)
    assert (finding.code, "so large that float32" in finding.cause) == ("division-by-zero", True)
