import concurrent.futures
from pathlib import Path

import pytest

import nanguard as ng
from support import run


def test_two_ranks_reach_one_verdict_under_ddp_and_fsdp2(tmp_path):
    def one_rank(rank):
        script = Path(__file__).with_name("two_ranks.py")
        return run(script, rank, tmp_path / "store", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(one_rank, range(2)))
    assert [result.returncode for result in results] == [0, 0], "".join(r.stderr for r in results)


@pytest.mark.parametrize("call", [ng.all_finite, ng.scan])
def test_a_group_without_a_distributed_run_is_an_error(call):
    with pytest.raises(ValueError, match="initialised"):
        call(1.0, group=object())
