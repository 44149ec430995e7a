"""A write that was killed does not fail later scans."""

import signal

import numpy as np
import pytest

import nanguard as ng
from support import NAN, run

KILLED_IN_A_DUMP = """
import os, shutil, numpy as np, nanguard as ng
shutil.move = os.rename = os.replace = lambda *_: os.kill(os.getpid(), 9)
ng.Guard(dump_dir="dumps")(lambda x: x + 1)(np.float32(["nan"]))
"""


def test_the_draft_of_a_killed_dump_is_passed_over(tmp_path):
    np.save(tmp_path / "w.npy", np.ones(2))
    assert run("-c", KILLED_IN_A_DUMP, cwd=tmp_path).returncode == -signal.SIGKILL
    (tensors,) = tmp_path.glob("dumps/.writing-*/*/*.safetensors")
    assert not ng.scan(tensors).ok
    assert ng.scan(tmp_path).ok


def test_so_is_one_that_the_first_release_left(tmp_path):
    np.save(tmp_path / "w.npy", np.ones(2))
    (draft := tmp_path / ".writing-k3_x9q0a" / "incident").mkdir(parents=True)
    (draft / "tensors.safetensors").touch()
    assert ng.scan(tmp_path).ok


@pytest.mark.parametrize("name", [".hidden", ".writing", ".writing-chapters"])
def test_a_hidden_folder_of_the_user_is_scanned(tmp_path, name):
    (tmp_path / name).mkdir()
    np.save(tmp_path / name / "w.npy", np.float32([NAN]))
    assert list(ng.scan(tmp_path).bad) == [f"{name}/w.npy"]
