"""The sorter, told to take the CPU for a device, and the kernels on what it sorts."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import backend_registration

from nanguard.frameworks.torch import native
from nanguard_backends._batches import Sorter, are_apart
from support import run

SIZES = {torch.float32: 4, torch.float16: 2, torch.bfloat16: 2}


@pytest.fixture(params=["methods", "dlpack"])
def sort(request):
    capsule = native.exchange_capsule() if request.param == "dlpack" else None
    if request.param == "dlpack" and capsule is None:
        pytest.skip("this torch has no C interface to DLPack")
    classes = torch.Tensor, torch.nn.Parameter, torch.UntypedStorage
    return Sorter(*classes, SIZES, "_base", ["meta"], capsule).sort


def spans(group):
    return np.frombuffer(group.spans, np.int64).reshape(-1, 2).tolist()


def test_tensors_are_grouped_by_dtype_in_their_order(sort):
    tensors = [torch.ones(n + 1, dtype=list(SIZES)[n % 3]) for n in range(100)]
    groups, others = sort(tensors, True)
    assert ([group.dtype for group in groups], others) == (list(SIZES), [])
    for number, group in enumerate(groups):
        assert spans(group) == [[x.data_ptr(), len(x)] for x in tensors[number::3]]


def test_a_view_is_taken_only_if_it_fills_its_memory_once(sort):
    whole = torch.arange(60.0)
    for shape in itertools.product([1, 2, 3], repeat=3):
        for strides in itertools.product([0, 1, 2, 3, 6], repeat=3):
            view = whole.as_strided(shape, strides, 5)
            is_dense = sorted(view.flatten().tolist()) == list(range(5, 5 + view.numel()))
            (group,), others = sort([whole, view], False)
            expected = [[whole.data_ptr() + 20, view.numel()]] if is_dense else []
            assert (spans(group)[1:], len(others)) == (expected, not is_dense), (shape, strides)


def shrunk(size):
    view = torch.ones(8)[4:]
    view.untyped_storage().resize_(size)
    return view


class Subclass(torch.Tensor):
    pass


HIDDEN = {
    "coo": lambda: torch.ones(2).to_sparse(),
    "csr": lambda: torch.ones(2, 2).to_sparse_csr(),
    "mkldnn": lambda: torch.ones(2).to_mkldnn(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2, 3)] * 2).transpose(1, 2),
    "zero": lambda: torch._efficientzerotensor(3),
    "functional": lambda: torch._to_functional_tensor(torch.ones(2)),
    "freed": lambda: shrunk(0),
    "a byte short": lambda: shrunk(31),
    "misaligned": lambda: torch.frombuffer(bytearray(9), dtype=torch.float32, offset=1),
    "subclass": lambda: torch.ones(2).as_subclass(Subclass),
    "integer": lambda: torch.ones(2, dtype=torch.int32),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", HIDDEN)
def test_a_tensor_whose_memory_is_not_plain_is_left_out(sort, kind):
    odd, plain = HIDDEN[kind](), torch.ones(2)
    for tensors in [odd, plain], [plain, odd]:
        (group,), (other,) = sort(tensors, False)
        assert other is odd
        assert spans(group) == [[plain.data_ptr(), 2]]


def test_tensors_that_touch_are_apart_and_those_that_share_a_byte_are_not(sort):
    x = torch.ones(8)
    groups, _ = sort([x[4:], x[:4].view(torch.float16)], True)
    assert are_apart(groups, x.data_ptr() + 32, 4)
    assert not are_apart(groups, x.data_ptr() + 31, 4)
    assert not are_apart(sort([x[4:], x.view(torch.float16)[:9]], True)[0], 0, 0)


def test_the_kernels_on_torchs_tensors():
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot simulate a device")
    chosen = Path(__file__).with_name("with_torch.py"), "-k", "not first_call_of_all"
    result = run("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *chosen)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not re.search(r"\d+ skipped", result.stdout)
