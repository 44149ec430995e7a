import itertools
import types

import pytest

from nanguard.base import patching


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))])
def test_patches_come_out_in_any_order(order):
    owner, undos = types.SimpleNamespace(value="own"), [patching.Undo() for _ in range(3)]
    for undo in undos:
        patching.replace(undo, owner, "value", object())
        patching.replace(undo, owner, "added", object())
    for number in order:
        undos[number].close()
    assert vars(owner) == {"value": "own"}


def test_a_later_change_by_the_program_stays():
    owner = types.SimpleNamespace(value="own")
    with patching.Undo() as undo:
        patching.replace(undo, owner, "value", "ours")
        owner.value = "the program's"
    assert owner.value == "the program's"


def test_an_interrupted_step_is_taken_again_and_a_failed_one_is_not():
    taken, errors = [], [KeyboardInterrupt, None, KeyError]

    def step(name):
        taken.append(name)
        if errors and (error := errors.pop(0)):
            raise error

    undo = patching.Undo()
    for name in "cba":
        undo.add(step, name)
    with pytest.raises(KeyError) as caught:
        undo.close()
    assert ("".join(taken), type(caught.value.__context__)) == ("aabc", KeyboardInterrupt)


def test_a_shared_change_lasts_from_its_first_user_to_its_last():
    items, first, second = [], patching.Undo(), patching.Undo()
    shared = patching.Shared(lambda undo: patching.append(undo, items, "hook"))
    shared(first), shared(second), first.close(), first.close()
    assert items == ["hook"]
    second.close()
    assert items == []
