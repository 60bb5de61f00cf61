"""Takes an order to a job's hosts over ssh."""

import socket
from collections.abc import Mapping

from mnlaunch.cluster.hosts import Host, hosts_of
from mnlaunch.cluster.interfaces import is_loopback, list_interfaces
from mnlaunch.cluster.names import short_name
from mnlaunch.findings import Failure, UsageError
from mnlaunch.job.schema import Cluster, Job
from mnlaunch.launchers import ssh
from mnlaunch.supervision.control.nodes import on_storage
from mnlaunch.supervision.control.orders import Order, Output, RelayReader, Unreachable, relay_arguments

_LOGIN_SECONDS = 30


def deliver(order: Order, job: Job, environ: Mapping[str, str], output: Output) -> bool:
    """Returns whether a host had the run, or the log. Raises Unreachable for one that cannot be asked."""
    hosts = hosts_of(job) or _master_of_a_launch_by_hand(order, job)
    if order.rank is None:  # only a rank's log can lie on another node than the first
        hosts = hosts[:1]
    return any(_relay(order, host, environ, output) for host in hosts)


def _master_of_a_launch_by_hand(order: Order, job: Job) -> list[Host]:
    """Node 0, if it is another machine, and this one has no trace of the run and so does not see its output_dir."""
    address = (job.cluster.master_addr or "").strip("[] ")
    if not address or job.slurm or job.for_kubernetes or _is_this_machine(address):
        return []
    if on_storage(order.folder, (order.folder / "mnlaunch").exists):
        return []
    try:
        return hosts_of(Job(cluster=Cluster(hosts=[address])))
    except UsageError:  # it is no name that ssh could be given
        return []


def _is_this_machine(address: str) -> bool:
    if short_name(address) in ("localhost", short_name(socket.gethostname())) or is_loopback(address):
        return True
    return any(interface.holds(address) for interface in list_interfaces())


def _relay(order: Order, host: Host, environ: Mapping[str, str], output: Output) -> bool:
    reader = RelayReader(host.name, output)
    try:
        remote = ssh.RemoteCommand(host, relay_arguments(order), environ, reader.put, _LOGIN_SECONDS)
    except Failure as failure:
        raise Unreachable(*failure.findings) from None
    with remote:
        return reader.outcome(remote.has_ended)
