"""Faulty programs modelled on public bug reports, each with the remedy that its hint gives.

They have the form of those in `reported`, and are model-labelled. With `remedied=True`, each
follows its finding's hint, and is healthy.
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from support.programs import faulty_program


@faulty_program(
    "backward", "sqrt", "infinite-gradient", "root of a zero second moment, differentiated"
)
def jax_meta_gradient_through_adam(remedied=False):
    """https://github.com/google-deepmind/optax/issues/882"""
    import jax
    import optax

    x = np.array([[1.0, 0.0, 2.0], [0.5, 0.0, -1.0]], "float32")  # the middle feature is unused
    y = np.array([1.0, -1.0], "float32")
    inner = optax.adam(0.1, eps_root=1e-12 if remedied else 0.0)

    def loss(w):
        return ((x @ w - y) ** 2).mean()

    def adapted_loss(w):
        state = inner.init(w)
        for _ in range(2):
            updates, state = inner.update(jax.grad(loss)(w), state)  # culprit
            w = optax.apply_updates(w, updates)
        return loss(w)

    return jax.jit(jax.grad(adapted_loss))(np.array([0.3, -0.2, 0.1], "float32"))


@faulty_program("forward", "sqrt", "integer-overflow", "squares of int16 samples wrap around")
def numpy_loudness_of_integer_audio(remedied=False):
    """https://github.com/librosa/librosa/issues/1656"""
    pcm = (12000 * np.sin(np.arange(1024) * 0.05)).astype(np.int16)
    pcm = pcm.astype(float) if remedied else pcm
    power = (pcm.reshape(-1, 128) ** 2).mean(axis=1)
    return np.sqrt(power)  # culprit


@faulty_program("forward", "div", "epsilon-underflow", "normalize's epsilon is zero in float16")
def padding_normalised_in_float16(remedied=False):
    """https://github.com/pytorch/pytorch/issues/32137"""
    torch.manual_seed(0)
    table = nn.Embedding(6, 4, padding_idx=0).half()
    options = {"eps": 1e-4} if remedied else {}
    with torch.no_grad():
        unit = functional.normalize(table(torch.tensor([3, 1, 0])), dim=-1, **options)  # culprit
    return unit @ unit.T


@faulty_program(
    "backward", "xlogy kl_div", "infinite-gradient", "a differentiated target underflows to zero"
)
def reverse_kl_at_low_temperature(remedied=False):
    """https://github.com/MakazhanAlpamys/Soup/issues/719"""
    torch.manual_seed(0)
    student, teacher = nn.Linear(4, 5), nn.Linear(4, 5)
    x = 8 * torch.randn(6, 4)
    with torch.no_grad():
        taught = (teacher(x) / 0.05).log_softmax(-1)
    logits = student(x) / 0.05
    target = logits.log_softmax(-1) if remedied else logits.softmax(-1)
    loss = functional.kl_div(taught, target, reduction="batchmean", log_target=remedied)  # culprit
    loss.backward()
    torch.optim.SGD(student.parameters(), lr=0.01).step()
    return loss, student.weight


@faulty_program("forward", "pow", "outside-domain", "fractional power of a negative similarity")
def multiscale_similarity_of_opposites(remedied=False):
    """https://github.com/VainF/pytorch-msssim/issues/7"""
    torch.manual_seed(0)
    truth = torch.rand(1, 1, 16, 16)
    guess = (1 - truth).requires_grad_()
    a, b, levels = guess, truth, []
    for _ in range(3):
        da, db = a - a.mean(), b - b.mean()
        levels.append((2 * (da * db).mean() + 9e-4) / ((da * da + db * db).mean() + 9e-4))
        a, b = functional.avg_pool2d(a, 2), functional.avg_pool2d(b, 2)
    scores = torch.stack(levels).clip(min=1e-12) if remedied else torch.stack(levels)
    loss = 1 - (scores ** torch.tensor([0.2, 0.5, 0.3])).prod()  # culprit
    loss.backward()
    return loss, guess.grad
