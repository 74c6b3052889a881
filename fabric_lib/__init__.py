"""One-sided writes between processes and hosts, with counters that say when the data has arrived."""

from fabric_lib.choice import FABRICS, open_fabric
from fabric_lib.errors import FabricError
from fabric_lib.interface import (
    TAG_LIMIT,
    Accepted,
    Advanced,
    Arrived,
    Closed,
    Event,
    Fabric,
    Pages,
    Received,
    Region,
    Written,
)
from fabric_lib.memory import LayerCounter, Memory, allocate

__all__ = [
    "FABRICS",
    "TAG_LIMIT",
    "Accepted",
    "Advanced",
    "Arrived",
    "Closed",
    "Event",
    "Fabric",
    "FabricError",
    "LayerCounter",
    "Memory",
    "Pages",
    "Received",
    "Region",
    "Written",
    "allocate",
    "open_fabric",
]
