"""Opens a fabric by name."""

from fabric_lib.errors import FabricError
from fabric_lib.interface import Fabric
from fabric_lib.local import LocalFabric

FABRICS = ("auto", "local", "tcp", "shm", "verbs", "efa")


def open_fabric(name: str, *, host: str = "127.0.0.1", device: int | None = None) -> Fabric:
    if name in ("auto", "local"):
        return LocalFabric(device)
    raise FabricError(f"there is no fabric {name!r}: choose one of {', '.join(FABRICS)}")
