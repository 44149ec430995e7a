"""Replays of distributed models, which any rank may have to give up half way."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from ...base import listeners


def alone_in_replays(forward: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    """DDP's reducer never recovers from half a backward pass, so a replay goes round it.

    With a static graph it counts the first pass's hooks, whichever way that pass was made.
    """
    if not listeners.is_replaying() or ddp.static_graph:
        return forward(ddp, *args, **kwargs)
    if ddp.device_ids:
        (args,), (kwargs,) = ddp.to_kwargs(args, kwargs, ddp.device_ids[0])
    return ddp.module(*args, **kwargs)


def reset_shards(modules: Sequence[Any]) -> None:
    """Ranks that left FSDP2 at different layers would go on to gather different weights."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    for module in (each for each in modules if isinstance(each, sharded)):
        with contextlib.suppress(RuntimeError):  # It is not the root.
            getattr(module, "reset_iter_state", module.reshard)()
