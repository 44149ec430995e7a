"""The few collectives that ranks need to agree, on torch.distributed."""

from __future__ import annotations

import sys
from typing import Any, TypeVar

T = TypeVar("T")


def is_running() -> bool:
    module = sys.modules.get("torch.distributed")
    return bool(module and module.is_available() and module.is_initialized())


def validate(group: Any) -> None:
    """``None`` stands for all ranks."""
    if group is None:
        return
    if not is_running():
        raise ValueError("group was given, but torch.distributed has not been initialised")
    if not isinstance(group, sys.modules["torch.distributed"].ProcessGroup):
        raise TypeError(
            "group must be a process group that this rank is in, such as "
            f"torch.distributed.group.WORLD, not {group!r}"
        )


def _require(group: Any) -> Any:
    validate(group)
    return sys.modules["torch.distributed"]


def on_any_rank(flag: object, group: Any) -> bool:
    """One all-reduce of one number."""
    module, torch = _require(group), sys.modules["torch"]
    backend = str(module.get_backend(group))
    on_host = "gloo" in backend or backend == "mpi" or not torch.accelerator.is_available()
    device = "cpu" if on_host else torch.accelerator.current_accelerator()
    vote = torch.full((1,), int(bool(flag)), dtype=torch.int32, device=device)
    module.all_reduce(vote, module.ReduceOp.MAX, group)
    return bool(vote.item())


def from_every_rank(value: T, group: Any) -> dict[int, T]:
    """By each one's rank in the whole run."""
    module = _require(group)
    values: list[Any] = [None] * module.get_world_size(group)
    module.all_gather_object(values, value, group)
    ranks = module.get_process_group_ranks(module.group.WORLD if group is None else group)
    return dict(zip(ranks, values, strict=True))
