"""The few collectives that ranks need to agree, on torch.distributed."""

from __future__ import annotations

import sys
from typing import Any, TypeVar

T = TypeVar("T")


def is_running() -> bool:
    ask = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return ask is not None and bool(ask())  # A build without it has no such function.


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


class Ranks:
    """Those that act together: a group's if torch.distributed is running, or else this one."""

    def __init__(self, group: Any, *, alone: bool = False) -> None:
        self.group, self._alone = group, alone

    def are_several(self) -> bool:
        return not self._alone and is_running()

    def any(self, flag: bool) -> bool:
        return on_any_rank(flag, self.group) if self.are_several() else flag


class Lockstep:
    """Lets any rank drop out of work that holds collectives, and leaves no other waiting in one.

    The ranks vote before each collective, and a rank that leaves votes once more. So the first
    vote in which one leaves is the last for all.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._is_over = ranks, False

    def is_needed(self) -> bool:
        return self._ranks.are_several()

    def all_are_here(self) -> bool:
        self._is_over = self._is_over or self._ranks.any(False)
        return not self._is_over

    def leave(self) -> None:
        self._is_over = self._is_over or self._ranks.any(True)
