import pickle

import pytest

from nanguard.training.updates import Recent, Update


@pytest.mark.parametrize("count", [0, 3, 4, 11])
def test_the_last_updates_come_back_as_they_were_given_whatever_their_lengths(count):
    recent, given = Recent(4), []
    for n in range(count):
        sizes = [1e300 / (1 + x) for x in range(n * 3 % 7)]
        given.append(Update(n, -n, (0.1,) * (n % 3), 2.0, 1.0, sizes, [n], sizes[::-1], [(n, 1)]))
        earlier = recent.copy()
        recent.append(given[-1].row(), given[-1].parts)
        assert list(earlier) == given[-5:-1]
    assert list(recent) == list(pickle.loads(pickle.dumps(recent))) == given[-4:]
