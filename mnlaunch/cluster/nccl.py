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
# Without a setting NCCL takes the first of these that matches anything, after ib* and the subnet of NCCL_COMM_ID.
_LATER_TIERS = ("^docker,lo,virbr", "docker", "lo", "virbr")


def with_conf_files(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment as NCCL sees it. The first to set a name wins: the environment, the user's file, the system's."""
    settings = dict(environ)
    users_file = environ.get("NCCL_CONF_FILE") or f"{environ.get('HOME', '')}/.nccl.conf"
    for path in (users_file, SYSTEM_CONF):
        try:
            with Path(path).open(errors="replace") as file:
                lines = file.read(1 << 20).split("\n")
        except (OSError, ValueError):
            continue
        for line in lines:
            # NCCL reads its files when it starts, which may be after gloo has chosen its interface.
            if "=" in line and not line.startswith(("#", "GLOO_")):
                name, _, value = line.partition("=")
                settings.setdefault(name, value)
    return settings


def interface_setting(settings: Mapping[str, str]) -> str:
    """NCCL_SOCKET_IFNAME, which NCCL ignores when it is shorter than two characters."""
    value = settings.get(INTERFACE_VARIABLE, "")
    return value if len(value) > 1 else ""


def matches(name: str, pattern: str, port: int | None = None) -> bool:
    """Whether a pattern selects an interface, or a port of an RDMA device.

    The syntax is that of NCCL_SOCKET_IFNAME and NCCL_IB_HCA: a list of `prefix` or `prefix:port`, perhaps after `^`
    (all but these) and `=` (exact names).
    """
    negated = pattern.startswith("^")
    pattern = pattern.removeprefix("^")
    exact = pattern.startswith("=")
    entries = [entry for entry in pattern.removeprefix("=").split(",") if entry.partition(":")[0]]

    def fits(entry: str) -> bool:
        prefix, *ports = entry.split(":")
        name_fits = name == prefix if exact else name.startswith(prefix)
        port_fits = port is None or not ports or ports[0] == str(port)
        return name_fits and port_fits

    is_listed = not entries or any(map(fits, entries))
    return is_listed != negated


def usable(interfaces: Iterable[Interface], settings: Mapping[str, str]) -> list[Interface]:
    """The running interfaces, each with only the addresses that NCCL considers, and those with IPv4 first."""
    family = settings.get("NCCL_SOCKET_FAMILY", "")

    def is_considered(address: str) -> bool:
        if ":" in address:
            return family != "AF_INET" and address != "::1/128"
        return family != "AF_INET6"

    found = []
    for interface in interfaces:
        addresses = tuple(filter(is_considered, interface.addresses))
        if interface.running and addresses:
            found.append(replace(interface, addresses=addresses))
    return sorted(found, key=lambda interface: interface.is_ipv6)


def chosen_interfaces(interfaces: Iterable[Interface], settings: Mapping[str, str]) -> list[Interface]:
    """The interfaces that NCCL takes. It bootstraps over the first, and its socket transport may use them all."""
    running = usable(interfaces, settings)

    def matching(pattern: str) -> list[Interface]:
        return [interface for interface in running if matches(interface.name, pattern)][:_MAX_INTERFACES]

    if setting := interface_setting(settings):
        return matching(setting)
    tiers = [matching("ib"), _in_subnet_of(settings.get("NCCL_COMM_ID", ""), running), *map(matching, _LATER_TIERS)]
    return next((tier for tier in tiers if tier), [])


def _in_subnet_of(comm_id: str, interfaces: Sequence[Interface]) -> list[Interface]:
    """The first interface in the subnet of NCCL_COMM_ID, which is `address:port`."""
    try:
        root = ipaddress.ip_address(comm_id.rpartition(":")[0].strip("[]"))
    except ValueError:
        return []
    for interface in interfaces:
        if any(root in ipaddress.ip_interface(address).network for address in interface.addresses):
            return [interface]
    return []


def net_plugin(settings: Mapping[str, str]) -> str:
    """The name of the network plugin that NCCL would load, if there is one. Whether it then starts, only NCCL knows."""
    wanted = settings.get("NCCL_NET_PLUGIN", "libnccl-net.so")
    if wanted.lower() == "none":
        return ""
    folders = [folder for folder in settings.get("LD_LIBRARY_PATH", "").split(":") if folder]
    loader_cache = b""
    with contextlib.suppress(OSError):
        loader_cache = LOADER_CACHE.read_bytes()
    for entry in filter(None, wanted.split(",")):
        for library in (entry, f"libnccl-net-{entry}.so"):
            paths = [library] if "/" in library else [f"{folder}/{library}" for folder in folders]
            if any(map(os.path.isfile, paths)) or b"/%s\0" % os.fsencode(library) in loader_cache:
                return library
    return ""


def read_log(text: str) -> tuple[str, str]:
    """The network that NCCL really chose and the version that was really loaded, from its NCCL_DEBUG=INFO log."""
    network = version = ""
    if found := re.search(r"NCCL INFO Using network (.+)", text):
        network = found[1].strip()
    if found := re.search(r"NCCL version (\d[\w.]*)", text):
        version = found[1]
    return network, version
