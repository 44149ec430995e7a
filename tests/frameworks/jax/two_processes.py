"""One of two processes that share an array. They have no collectives, so any use of one fails."""

import sys

import jax
import numpy as np

import nanguard as ng
from nanguard.frameworks.jax import placement

rank, address = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}"
placement.name_of = lambda device: f"tpu:{device.id}"
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
array = np.arange(24, dtype=np.float32).reshape(8, 3)
array[7, 1] = np.nan
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
x = jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

assert ng.all_finite([x, x]) == (rank == 0)
stats, own = ng.scan([x])["0"], np.split(array, 2)[rank]
assert (stats.numel, stats.min, stats.max) == (own.size, np.nanmin(own), np.nanmax(own))
assert stats.first_bad == [None, (7, 1)][rank]
