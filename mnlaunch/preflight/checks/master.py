"""What a node that cannot join the rendezvous can tell by itself."""

import ipaddress
import re
from dataclasses import dataclass

from mnlaunch.cluster.interfaces import is_loopback
from mnlaunch.cluster.names import short_name
from mnlaunch.findings import Finding, listed
from mnlaunch.job.secrets import redact
from mnlaunch.preflight.facts import Facts

SET_MASTER = "set cluster.master_addr (or --main_process_ip) to node 0's address; `hostname -I` there prints it."

_HOST_NAME = re.compile(r"(?=.{1,253}$)(\w[\w-]{0,62}\.)*\w[\w-]{0,62}\.?", re.ASCII)
# What people paste in place of a host: scheme://user@[host]:port/path, with any part but the host left out.
_URL = re.compile(r"(?:\w+://)?(?:[^@/]*@)?\[?(?P<host>[^\[\]/]+?)\]?(?::(?P<port>\d+))?(?:/.*)?")
# In the order of how far the attempt got.
_KINDS = ("unresolved", "no route", "filtered", "refused", "foreign", "version", "unproven", "secret", "job")


@dataclass(frozen=True)
class MasterObstacle:
    """Why one attempt to join the rendezvous, or to hold it, failed."""

    kind: str  # one of _KINDS; or, where this node should listen, busy or forbidden
    address: str = ""
    detail: str = ""

    def progress(self) -> int:
        """How far the attempt got. Of a name's several addresses, the one that got furthest says most."""
        return _KINDS.index(self.kind)


def is_address(text: str) -> bool:
    """Whether this is an IP address, and not a name."""
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def malformed(master: str) -> Finding | None:
    """The finding for a master address that no node could dial, judged by its text alone."""
    shown = f"The master address {redact(master)!r:.100}"
    if is_address(master):
        address = ipaddress.ip_address(master)
        if address.is_unspecified or address.is_multicast or (address.is_link_local and address.version == 6):
            return Finding("master-address-invalid", f"{shown} is not one that other nodes can dial.", SET_MASTER)
        return None
    if _HOST_NAME.fullmatch(master) and not re.fullmatch(r"[\d.]+", master):
        return None
    fix = SET_MASTER
    url = _URL.fullmatch(master)
    if url and url["host"] != master and not malformed(url["host"]):
        flags = f"--main_process_ip {url['host']}"
        if url["port"]:
            flags += f" --main_process_port {url['port']}"
        fix = f"pass {flags}, or set the same under `cluster`."
    return Finding("master-address-invalid", f"{shown} is neither an IP address nor a host name.", fix)


def loopback_master(node: Facts) -> Finding:
    """The finding for a master that leads to loopback, where the job's other nodes did not turn up."""
    address = node.master_addresses[0]
    is_own_name = short_name(node.master) in ("localhost", "ip6-localhost", short_name(node.name))
    if is_own_name or is_address(node.master):
        where = _master_at(node, address)
        message = f"The master address {where} leads each machine to itself, but the job has {node.nodes} nodes."
        return Finding("master-address-invalid", message, f"{SET_MASTER} To run all nodes here, pass --local.")
    message = f"{node.master} resolves to {address} on {node.name}, which is its own loopback and not node 0."
    fix = f"remove {node.master} from that line of /etc/hosts on {node.name}, or {SET_MASTER}"
    return Finding("master-unresolvable", message, fix, nodes=(node.name,))


def unresolved(master: str, names: tuple[str, ...]) -> Finding:
    """The finding for a master's name that does not resolve on the nodes called `names`."""
    message = f"The master's name, {master}, does not resolve on {listed(names)}."
    return Finding("master-unresolvable", message, f"add it to /etc/hosts or DNS, or {SET_MASTER}", nodes=names)


def other_version(node: Facts, master: str) -> Finding:
    """The finding for a coordinator that does not understand this node's messages."""
    message = f"{master} runs another version of mnlaunch than {node.name}, which has {node.versions['mnlaunch']}."
    return Finding("version-mismatch", message, "install the same version on every node.", nodes=(node.name,))


def blocked(node: Facts, port: int, obstacle: MasterObstacle, job: str) -> Finding:
    """The finding for an obstacle that this node met on the master port. `job` is the node's own job."""
    here = (node.name,)
    place = _master_at(node, obstacle.address)
    if obstacle.kind == "unresolved":
        return unresolved(node.master, here)
    if obstacle.kind in ("busy", "forbidden", "foreign", "job"):
        return _port_in_use(node, port, obstacle, job)
    if obstacle.kind in ("secret", "unproven"):
        return not_let_in(obstacle.kind, node.name, f"{place}, port {port}")
    if obstacle.kind == "version":
        return other_version(node, place)
    if obstacle.kind == "refused" and is_loopback(obstacle.address) and node.nodes > 1:
        return loopback_master(node)
    if node.rank == 0:
        own = [each for each in node.interfaces if each.running and each.address and not is_loopback(each.address)]
        message = f"{node.name} has rank 0, but the master address {place} is not its own."
        fix = f"{SET_MASTER} If another machine is node 0, correct --node-rank here."
        return Finding("master-address-invalid", f"{message} It has {listed(own) or 'none'}.", fix, nodes=here)
    return _unreachable(node, port, obstacle)


def not_let_in(reason: str, name: str, master: str) -> Finding:
    """The finding for the node `name`, whose proof the mnlaunch at `master` refused as `secret` or `unproven`."""
    other_job = "If that is another job, give this one another cluster.master_port."
    if reason == "secret":
        message = f"{name} and the mnlaunch at {master}, do not have the same MNLAUNCH_SECRET."
        fix = f"export the same MNLAUNCH_SECRET on every node; a launcher makes up its own otherwise. {other_job}"
        return Finding("secret-mismatch", message, fix, nodes=(name,))
    message = f"{name} and the mnlaunch at {master}, do not have the same job."
    fix = (
        "give every node the same job file, under the same name, and the same --set flags. With the same "
        f"MNLAUNCH_SECRET exported on every node, preflight lists the keys that differ. {other_job}"
    )
    return Finding("job-mismatch", message, fix, nodes=(name,))


def _master_at(node: Facts, address: str) -> str:
    """The master as the user gave it, with the address that it resolved to."""
    return address if node.master == address else f"{node.master} ({address})"


def _port_in_use(node: Facts, port: int, obstacle: MasterObstacle, job: str) -> Finding:
    place = _master_at(node, obstacle.address)
    free_port = port + 1 if 1024 <= port < 65535 else 29500
    change_port = f"pass --main_process_port {free_port} on every node"
    if obstacle.kind == "busy":
        blamed = node.name
        message = f"Port {port} on {node.name} is held by {obstacle.detail or 'a program of another user'}."
        fix = f"stop it (`ss -tanp sport = :{port}`), or {change_port}."
    elif obstacle.kind == "forbidden":
        blamed = node.name
        message = f"{node.name} may not listen on port {port}: {obstacle.detail}."
        fix = f"{change_port}."
    elif obstacle.kind == "foreign":
        blamed = node.master
        message = f"Port {port} on {place} is held by a program that is not mnlaunch: {obstacle.detail}."
        fix = f"stop it (`ss -tanp sport = :{port}` on node 0), or {change_port}."
    else:
        blamed = node.master
        message = f"Port {port} on {place} is held by the job {obstacle.detail}, and {node.name} runs the job {job}."
        fix = f"{change_port} of this job. If the two are meant to be one, give them the same `name`."
    return Finding("port-in-use", message, fix, nodes=(blamed,))


def _unreachable(node: Facts, port: int, obstacle: MasterObstacle) -> Finding:
    if obstacle.kind == "refused":
        evidence = "nobody is listening"
        fix = "start node 0 with the same port, or raise --timeout."
    elif obstacle.kind == "filtered":
        evidence = "the connection is filtered, or the machine is off"
        fix = f"allow TCP port {port} from {node.name} in node 0's firewall or security group."
    else:
        evidence = "there is no route to it, or a firewall rejects it"
        fix = f"check `ip route get {obstacle.address}` on {node.name}, or {SET_MASTER}"
    if not is_address(node.master):
        fix += f" `getent hosts {node.master}` must print the same on every node."
    message = f"{node.name} cannot reach {_master_at(node, obstacle.address)}, port {port}: {evidence}."
    return Finding("master-unreachable", message, fix, nodes=(node.name,))
