"""The state of a global generator is taken again only when it has changed, and is never stale."""

import random

import numpy as np
import pytest

from nanguard.base.patching import Undo
from nanguard.training import randomness


def draws():
    return random.gauss(), random.random(), np.random.standard_normal(), np.random.random()


CHANGES = {
    "none": lambda: None,
    "a draw": lambda: (random.random(), np.random.random()),
    "a whole round of draws": lambda: (random.getrandbits(624 * 32), np.random.bytes(624 * 4)),
    "a normal value": lambda: (random.gauss(), np.random.standard_normal()),
    "a seed": lambda: (random.seed(5), np.random.seed(5)),
    "another twister": lambda: np.random.set_bit_generator(np.random.MT19937(1)),
    "another kind": lambda: np.random.set_bit_generator(np.random.PCG64(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_same_numbers_are_drawn_again_after(change):
    with Undo() as undo:
        undo.add(np.random.set_bit_generator, np.random.get_bit_generator())
        for _ in range(3):  # Every second normal value is a spare one, and takes no draw.
            randomness.capture(None)
            CHANGES[change]()
            state, expected = randomness.capture(None), draws()
            randomness.restore(state)
            assert draws() == expected
            randomness.restore(state)
