"""A finding reads well, and following its hint cures the fault."""

import re

import jax
import numpy as np
import pytest
import torch
from torch import nn

import nanguard as ng
from nanguard.tracing import names
from support import NAN, run_cli
from support.programs import remedied

pytestmark = pytest.mark.filterwarnings("ignore")

REMEDIES = {
    remedied.jax_meta_gradient_through_adam: ("gradient of sqrt", "set eps_root"),
    remedied.numpy_loudness_of_integer_audio: ("overflows int16", "astype(float)"),
    remedied.padding_normalised_in_float16: ("rounds to zero", "float32, or raise the epsilon"),
    remedied.reverse_kl_at_low_temperature: ("gradient of xlogy", "log_target=True"),
    remedied.multiscale_similarity_of_opposites: ("negative base", "x.clip(min=1e-12)"),
}


def gradient(function, x):
    x.requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)


@pytest.mark.parametrize("program", REMEDIES, ids=lambda program: program.__name__)
def test_the_hint_names_the_remedy_that_works(program):
    cause, hint = REMEDIES[program]
    finding = ng.explain(program)
    assert cause in finding.cause
    assert hint in finding.hint
    assert ng.explain(program, True) is None


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_example_in_a_hint_works_in_that_dtype_and_in_jax(dtype):
    zeros = torch.zeros(2, dtype=getattr(torch, dtype))
    hint = ng.explain(gradient, torch.sqrt, zeros).hint
    example, for_a_norm = re.search("as in (.*);.* use (.*)", hint).groups()
    norm = eval(f"lambda x: {for_a_norm}", {"sqrt": torch.sqrt, "sum": torch.sum})
    assert ng.all_finite(gradient(norm, zeros))
    function = eval(f"lambda x: {example}")
    assert function(zeros).min() > 0
    assert ng.all_finite(gradient(function, zeros))
    assert ng.all_finite(jax.grad(function)(jax.numpy.zeros((), dtype)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_margin_in_a_hint_does_not_round_away(dtype):
    ones = torch.ones(2, dtype=dtype)
    margin = float(re.search(r"1e-\d+", ng.explain(gradient, torch.acos, ones).hint)[0])
    assert ng.all_finite(gradient(lambda x: x.clamp(max=1 - margin).acos(), ones))


def test_a_division_inside_a_derivative_is_not_taken_for_the_users():
    finding = ng.explain(gradient, lambda x: torch.special.xlog1py(x + 1, x), -torch.ones(1))
    assert "in the derivative of special_xlog1py" in finding.cause
    assert "divisor" not in finding.hint


def test_a_zero_gradient_is_not_blamed_for_an_undefined_slope():
    assert "arrives" not in ng.explain(remedied.reverse_kl_at_low_temperature).cause


def test_wraparound_is_followed_through_assignments(marked):
    def program(x):
        squares = x * x  # here
        total = squares.sum()
        return np.log(total)

    cause = ng.explain(program, np.array([50_000], "int32")).cause
    assert re.search(rf"x \* x \(.*:{marked()}\) overflows int32", cause)


def test_wraparound_is_not_claimed_for_a_value_that_is_truly_negative():
    def overwritten(x):
        y = x * x
        y[:] = -5
        return np.sqrt(y)

    x = np.array([200], "int16")
    for program in overwritten, lambda x: np.sqrt(x - 300):
        cause = ng.explain(program, x).cause
        assert "outside the domain" in cause
        assert "wraps" not in cause


def test_looking_for_wraparound_writes_to_no_array():
    def program(x, out):
        y = np.dot(x, x, out)
        out -= 10
        return np.sqrt(y)

    out = np.zeros((1, 1))
    assert ng.explain(program, np.ones((1, 1)), out).op == "sqrt"
    assert out[0, 0] == -9


def test_run_gives_the_cause_of_a_bad_value_that_was_not_seen_to_do_harm(tmp_path):
    (tmp_path / "script.py").write_text("import numpy as np\nprint(np.log(np.array([0.0])))\n")
    result = run_cli("run", "script.py", cwd=tmp_path)
    assert result.returncode == 0
    assert "script.py:2" in result.stderr
    assert "the log of zero" in result.stderr


def test_a_numbered_layer_and_a_bad_input_are_called_what_they_are():
    x = torch.ones(1, 2)
    x[0, 0] = NAN
    finding = ng.explain(nn.Sequential(nn.Linear(2, 2)), x)
    assert finding.module == "0"
    assert " in layer 0" in str(finding)
    assert str(finding).splitlines()[-1].split()[0] == "input"


def test_a_module_with_no_path_is_searched_for_once(monkeypatch, tmp_path):
    searches, search = [], names.paths_around
    monkeypatch.setattr(names, "paths_around", lambda *a: searches.append(a) or search(*a))
    stray, x = nn.Tanh(), torch.ones(2)
    with ng.trace(nn.Linear(2, 2), log=tmp_path / "log.jsonl"):
        for _ in range(5):
            stray(x)
    assert len(searches) == 1


def test_a_module_with_no_path_gets_one_under_another_root(tmp_path):
    layer = nn.Threshold(0, NAN)

    def program():
        layer(torch.ones(1))
        return nn.Sequential(layer)(-torch.ones(1))

    assert ng.explain(program, log=tmp_path / "log.jsonl").module == "0"


def test_step_0_is_not_left_to_pass_for_a_jax_loops_first(tmp_path):
    loop = "import jax.numpy as jnp\nfor x in 2.0, 1.0, -1.0:\n    loss = jnp.log(x)\n"
    (tmp_path / "train.py").write_text(loop)
    result = run_cli("run", "train.py", cwd=tmp_path)
    assert (result.returncode, "step 0 above may be any of them" in result.stderr) == (1, True)


def test_a_librarys_mean_of_no_labels_is_put_down_to_the_batch():
    losses = pytest.importorskip("transformers.loss.loss_utils")
    labels = torch.full((2,), -100)
    finding = ng.explain(losses.fixed_cross_entropy, torch.ones(2, 3), labels, (labels >= 0).sum())
    assert (finding.code, "labels are all masked" in finding.hint) == ("division-by-zero", True)
    assert finding.hint.count("labels") == finding.hint.count("epsilon") == 1
