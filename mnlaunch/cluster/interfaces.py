"""This node's network interfaces, and what names resolve to here."""

import ipaddress
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from mnlaunch.cluster.limits import read_kernel_file


@dataclass(frozen=True)
class Interface:
    """A network interface, as the kernel describes it."""

    name: str
    addresses: tuple[str, ...] = ()  # with prefix lengths, in the order of getifaddrs: IPv4, then IPv6
    running: bool = True
    mbps: int = 0  # 0 where the driver does not say
    mtu: int = 1500

    @property
    def address(self) -> str:
        """The address that NCCL and gloo take when they are given this interface."""
        return self.addresses[0].partition("/")[0] if self.addresses else ""

    @property
    def is_ipv6(self) -> bool:
        """Whether `address` is an IPv6 one."""
        return ":" in self.address

    @property
    def device(self) -> str:
        """The name without an alias's suffix: eth0 for eth0:1."""
        return self.name.partition(":")[0]

    def holds(self, address: str) -> bool:
        """Whether this is one of the interface's addresses."""
        return any(own.partition("/")[0] == address for own in self.addresses)

    def __str__(self) -> str:
        if not self.running:
            return f"{self.name} (down)"
        return f"{self.name} ({self.address or 'no address'})"


def list_interfaces() -> list[Interface]:
    """This node's interfaces in the kernel's order, which decides NCCL's first choice."""
    links = psutil.net_if_stats()
    interfaces = []
    for name, entries in psutil.net_if_addrs().items():
        if name not in links:
            continue
        addresses = []
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                without_scope = entry.address.partition("%")[0]
                prefix_length = int(ipaddress.ip_address(entry.netmask or "::")).bit_count()
                addresses.append(f"{without_scope}/{prefix_length}")
        link = links[name]
        interfaces.append(
            Interface(name, tuple(addresses), "running" in link.flags, _speed(name, link.speed), link.mtu)
        )
    kernel_order = {name: number for number, name in socket.if_nameindex()}
    return sorted(interfaces, key=lambda interface: kernel_order.get(interface.device, 0))


def _speed(name: str, fallback: int) -> int:
    """The link's Mbit/s, from sysfs if possible: psutil asks through an old ioctl, which many fast cards ignore."""
    speed = read_kernel_file(Path("/sys/class/net", name, "speed"))
    mbps = int(speed) if speed.removeprefix("-").isdecimal() else fallback
    return max(mbps, 0)  # -1 stands for unknown


def resolve(name: str) -> tuple[str, ...]:
    """The addresses of a name or an address, in the resolver's order; none if it does not resolve."""
    try:
        answers = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return ()
    return tuple(dict.fromkeys(plain(str(answer[4][0])) for answer in answers))


def source_address(peer: str) -> str:
    """The own address that the routing table picks for reaching `peer`. Connecting a UDP socket sends nothing."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in peer else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 9))
            return str(probe.getsockname()[0])
    except OSError:
        return ""


def plain(address: str) -> str:
    """An IPv4 address as itself, where a dual-stack socket spells it as IPv6."""
    return address.removeprefix("::ffff:") if "." in address else address


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def is_link_local(address: str) -> bool:
    return address.startswith(("fe80:", "169.254."))
