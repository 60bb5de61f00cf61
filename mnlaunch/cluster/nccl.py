"""NCCL's settings and its choice of interface and plugin, by the rules of its source."""

import contextlib
import ipaddress
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mnlaunch.cluster.interfaces import Interface

INTERFACE_VARIABLE = "NCCL_SOCKET_IFNAME"
SYSTEM_CONF = "/etc/nccl.conf"
LOADER_CACHE = Path("/etc/ld.so.cache")

_MAX_INTERFACES = 16
_LATER_TIERS = ("^docker,lo,virbr", "docker", "lo", "virbr")


def with_conf_files(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment as NCCL sees it. The first to set a name wins: the environment, the user's file, the system's."""
    settings = dict(environ)
    for path in (environ.get("NCCL_CONF_FILE") or f"{environ.get('HOME', '')}/.nccl.conf", SYSTEM_CONF):
        try:
            with Path(path).open(errors="replace") as file:
                lines = file.read(1 << 20).split("\n")
        except (OSError, ValueError):
            continue
        for name, equals, value in (line.partition("=") for line in lines if not line.startswith("#")):
            if equals:
                settings.setdefault(name, value)
    return settings


def interface_setting(settings: Mapping[str, str]) -> str:
    """NCCL_SOCKET_IFNAME, which NCCL ignores when it is shorter than two characters."""
    value = settings.get("NCCL_SOCKET_IFNAME", "")
    return value if len(value) > 1 else ""


def matches(name: str, pattern: str, port: int | None = None) -> bool:
    """The list syntax of NCCL_SOCKET_IFNAME and NCCL_IB_HCA: prefixes, after `^` (not) and `=` (exactly)."""
    negated = pattern.startswith("^")
    exact = pattern.removeprefix("^").startswith("=")
    entries = [entry.split(":") for entry in pattern.removeprefix("^").removeprefix("=").split(",")]
    entries = [entry for entry in entries if entry[0]]
    listed = not entries or any(
        (name == prefix if exact else name.startswith(prefix)) and (port is None or rest[:1] in ([], [str(port)]))
        for prefix, *rest in entries
    )
    return listed != negated


def usable(interfaces: Iterable[Interface], settings: Mapping[str, str]) -> list[Interface]:
    """The running interfaces, each with only the addresses that NCCL considers, and those with IPv4 first."""
    ipv6 = {"AF_INET": False, "AF_INET6": True}.get(settings.get("NCCL_SOCKET_FAMILY", ""))
    found = []
    for interface in interfaces:
        addresses = tuple(one for one in interface.addresses if ipv6 in (None, ":" in one) and one != "::1/128")
        if interface.running and addresses:
            found.append(replace(interface, addresses=addresses))
    return sorted(found, key=lambda interface: ":" in interface.address)


def chosen_interfaces(interfaces: Iterable[Interface], settings: Mapping[str, str]) -> list[Interface]:
    """NCCL bootstraps over the first of these, and its socket transport may use them all."""
    running = usable(interfaces, settings)

    def tier(pattern: str) -> list[Interface]:
        return [interface for interface in running if matches(interface.name, pattern)][:_MAX_INTERFACES]

    if setting := interface_setting(settings):
        return tier(setting)
    tiers = [tier("ib"), _beside(settings.get("NCCL_COMM_ID", ""), running), *map(tier, _LATER_TIERS)]
    return next(filter(None, tiers), [])


def _beside(comm_id: str, interfaces: Sequence[Interface]) -> list[Interface]:
    try:
        root = ipaddress.ip_address(comm_id.rpartition(":")[0].strip("[]"))
    except ValueError:
        return []
    return [one for one in interfaces if any(root in ipaddress.ip_interface(own).network for own in one.addresses)][:1]


def net_plugin(settings: Mapping[str, str]) -> str:
    """The name of the network plugin that NCCL would load, if there is one. Whether it then starts, only NCCL knows."""
    wanted = settings.get("NCCL_NET_PLUGIN", "libnccl-net.so")
    if wanted.lower() == "none":
        return ""
    libraries = [name for entry in filter(None, wanted.split(",")) for name in (entry, f"libnccl-net-{entry}.so")]
    folders = [folder for folder in settings.get("LD_LIBRARY_PATH", "").split(":") if folder]
    cached = b""
    with contextlib.suppress(OSError):
        cached = LOADER_CACHE.read_bytes()
    for library in libraries:
        paths = [library] if "/" in library else [f"{folder}/{library}" for folder in folders]
        if any(map(os.path.isfile, paths)) or b"/%s\0" % os.fsencode(library) in cached:
            return library
    return ""


def read_log(text: str) -> tuple[str, str]:
    """The network that NCCL really chose and the version that was really loaded, from its NCCL_DEBUG=INFO log."""
    network = re.search(r"NCCL INFO Using network (.+)", text)
    version = re.search(r"NCCL version (\d[\w.]*)", text)
    return network[1].strip() if network else "", version[1] if version else ""
