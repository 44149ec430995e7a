"""Where a JAX array lies: on which devices, and in which shards."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from ...devices.protocol import Index


class Part(NamedTuple):
    """An array on one device, and the index of its first element in the whole."""

    data: Any
    corner: Index


@functools.cache
def name_of(device: Any) -> str:
    if device.platform == "cpu":
        return "cpu"
    # The platform is "gpu" for both NVIDIA and AMD.
    kind = str(device).lower().partition(":")[0].partition("_")[0]  # "rocm:0", "TPU_0(...)"
    number = device.local_hardware_id
    return f"{kind}:{device.id if number is None else number}"


def first_device(array: Any) -> Any:
    return min(array.sharding.addressable_devices, key=lambda device: device.id)


def device_of(array: Any) -> str:
    return name_of(first_device(array))


def is_offloaded(array: Any) -> bool:
    """It belongs to a device, but has been moved out of that device's own memory."""
    kind = array.sharding.memory_kind
    return kind not in (None, "device") and kind != first_device(array).default_memory().kind


def distinct_parts(array: Any) -> list[Part]:
    """Those in this process. Replicas have the same corner, and count once."""
    if _is_its_own_shard(array):
        return [Part(array, (0,) * array.ndim)]
    shards = reversed(array.addressable_shards)  # Should replicas differ, JAX shows the first.
    found = {tuple([span.start or 0 for span in shard.index]): shard.data for shard in shards}
    return [Part(data, corner) for corner, data in sorted(found.items(), key=lambda x: x[0])]


def local_arrays(array: Any) -> list[Any]:
    """One for each of its devices, replicas too."""
    if _is_its_own_shard(array):
        return [array]
    return [shard.data for shard in array.addressable_shards]


def assembled(like: Any, arrays: Sequence[Any]) -> Any:
    """The reverse of ``local_arrays``."""
    if _is_its_own_shard(like):
        return arrays[0]
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, list(arrays))


def _is_its_own_shard(array: Any) -> bool:
    sharding = array.sharding
    return sharding.num_devices == 1 and not isinstance(sharding, jax.NamedSharding)
