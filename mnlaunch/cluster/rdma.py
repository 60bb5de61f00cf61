"""This node's RDMA ports, from sysfs."""

from dataclasses import dataclass
from pathlib import Path

from mnlaunch.cluster.limits import read_kernel_file

SYSFS = Path("/sys/class/infiniband")


@dataclass(frozen=True)
class RdmaPort:
    """One port of an InfiniBand, RoCE or EFA adapter."""

    device: str
    port: int
    state: str  # ACTIVE, DOWN, INIT, ...
    link_layer: str = ""  # InfiniBand, or Ethernet for RoCE
    rate: str = ""
    driver: str = ""

    @property
    def is_efa(self) -> bool:
        """Whether this is AWS's adapter. NCCL cannot drive it by itself, and its NCCL_IB_* variables do not apply."""
        return self.driver == "efa"

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"

    def __str__(self) -> str:
        return f"{self.device}:{self.port}"


def list_rdma_ports(root: Path = SYSFS) -> list[RdmaPort]:
    """Every port on this node, active or not."""
    return [_read_port(folder) for folder in sorted(root.glob("*/ports/*")) if folder.name.isdecimal()]


def _read_port(folder: Path) -> RdmaPort:
    adapter = folder.parent.parent
    driver = adapter / "device/driver"
    return RdmaPort(
        device=adapter.name,
        port=int(folder.name),
        state=read_kernel_file(folder / "state").rpartition(" ")[2],  # "4: ACTIVE"
        link_layer=read_kernel_file(folder / "link_layer"),
        rate=read_kernel_file(folder / "rate").partition(" (")[0],  # "400 Gb/sec (4X NDR)"
        driver=driver.resolve().name if driver.exists() else "",
    )
