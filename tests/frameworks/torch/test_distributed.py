from pathlib import Path

import pytest

import nanguard as ng
from support import run_two_ranks


def test_two_ranks_reach_one_verdict_under_ddp_and_fsdp2(tmp_path):
    run_two_ranks(Path(__file__).with_name("two_ranks.py"), tmp_path / "store")


@pytest.mark.parametrize("call", [ng.all_finite, ng.scan])
def test_a_group_without_a_distributed_run_is_an_error(call):
    with pytest.raises(ValueError, match="initialised"):
        call(1.0, group=object())
