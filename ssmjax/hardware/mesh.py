"""Which devices hold what."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class Placement:
    """Data parallelism over as many devices as divide the batch. Each holds all the weights."""

    def __init__(self, batch_size: int) -> None:
        devices = jax.devices()
        self.device_count = max(n for n in range(1, len(devices) + 1) if batch_size % n == 0)
        mesh = Mesh(np.array(devices[: self.device_count]), ("data",))
        self.everywhere = NamedSharding(mesh, PartitionSpec())
        self.by_rows = NamedSharding(mesh, PartitionSpec(None, "data"))  # of [micro-batch, batch, ...]

    def replicate(self, tree: Any) -> Any:
        return jax.device_put(tree, self.everywhere)
