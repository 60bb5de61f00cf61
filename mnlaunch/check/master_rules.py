"""Will every node dial the same address and port, and find node 0 there?"""

import ipaddress
import re
from collections.abc import Iterator

from mnlaunch.check.cluster_rules import if_several, passed_at_launch
from mnlaunch.check.setups import LaunchSetup
from mnlaunch.check.shell_values import NODE_LIST, TASK_OWN
from mnlaunch.check.sources import Setting
from mnlaunch.findings import Finding, Severity
from mnlaunch.preflight.checks.master import malformed


def master_findings(setup: LaunchSetup) -> Iterator[Finding]:
    yield from _port(setup)
    yield from _backend(setup)
    if setup.tool == "python" and setup.launch and (setup.machines or 1) > 1:  # each task is a rank
        exported = setup.launch.environment["MASTER_ADDR"]
        if setup.script and exported.name not in setup.script.conditional:
            yield from _address(exported, "give node 0's address, the same on every node.", "error")
    severity = if_several(setup)
    if severity and setup.tool in ("accelerate", "torchrun") and not setup.starts_nodes_itself:
        yield from _master(setup, severity)


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip(" []"))
    except ValueError:
        return host.strip().lower() in ("localhost", "localhost.localdomain")
    return address.is_loopback or address.is_unspecified


def _backend(setup: LaunchSetup) -> Iterator[Finding]:
    """Plugins may register other names, so only the collectives' backends are certain to be wrong."""
    at = setup.launch.flags["rdzv_backend"] if setup.launch and setup.tool == "torchrun" else Setting()
    if (at.text or "").lower() in ("nccl", "gloo", "mpi"):
        message = f"{at.name} is {at.text}, which is a backend for collectives, not for the rendezvous."
        yield at.finding("invalid-value", message, "use c10d or static.")


def _port(setup: LaunchSetup) -> Iterator[Finding]:
    at, severity = setup.flags["main_process_port"], if_several(setup)
    port = at.number
    if endpoint := re.fullmatch(r".*:(\d{1,9})", str(setup.flags["rdzv_endpoint"].value)):
        at, port = setup.flags["rdzv_endpoint"], int(endpoint[1])
    fix = "give one port, from 1024 to 65535, that is the same on every node."
    if port is not None and not 0 <= port <= 65535:
        yield at.finding("invalid-value", f"{at.name} has port {port:.0f}, which does not exist.", fix)
    elif severity and (port == 0 or TASK_OWN in str(at.value)) and not setup.starts_nodes_itself:
        how = "is 0" if port == 0 else "is drawn inside srun"
        message = f"The master port ({at.name}) {how}, so each machine picks its own, and they never meet."
        yield at.finding("invalid-value", message, fix, severity)
    run_id = setup.flags["rdzv_id"]
    if severity and TASK_OWN in str(run_id.value) and setup.flags["rdzv_backend"].value == "c10d":
        message = f"Each node draws its own {run_id.name}, so they never meet."
        yield run_id.finding("invalid-value", message, "use $SLURM_JOB_ID.", severity)


def _master(setup: LaunchSetup, severity: Severity) -> Iterator[Finding]:
    at = setup.flags["rdzv_endpoint"] or setup.flags["main_process_ip"]
    flag = "main_process_ip" if setup.tool == "accelerate" else "master_addr"
    fix = f"give node 0's address, the same on every node, as {flag} or --{flag}."
    if standalone := setup.flags["standalone"]:
        message = "With --standalone each node holds its own rendezvous, so they never meet."
        yield standalone.finding("master-address-invalid", message, f"remove it, and {fix}", severity)
        return
    if passed_at_launch(setup, flag) or (setup.shares_one_host and (at or setup.tool == "torchrun")):
        return
    if _may_be_node_0_alone(setup):
        severity = "warning"
    if at.value:
        is_placeholder = not setup.launch and "$" in str(at.value)
        yield from _address(at, fix, "warning" if is_placeholder else severity)
        return
    # Without both the command and its config, the address may come from the other.
    sees_both = setup.launch and (setup.accelerate or setup.tool == "torchrun")
    message = f"{flag} is not set, so the nodes cannot find each other."
    message += "" if sees_both else " That is fine if it is given at launch or in accelerate's default config."
    at = at or setup.flags["num_machines"]
    yield at.finding("master-address-missing", message, fix, severity if sees_both else "warning")


def _may_be_node_0_alone(setup: LaunchSetup) -> bool:
    """Outside Slurm, the script may be node 0's own, or be run several times on one machine."""
    if not (setup.launch and setup.script) or setup.launch.step or setup.script.directives:
        return False
    return not setup.flags["machine_rank"].count


def _address(at: Setting, fix: str, severity: Severity) -> Iterator[Finding]:
    has_port = at.name.replace("-", "_").endswith("rdzv_endpoint")
    text = at.text or ""
    if str(at.value).startswith(TASK_OWN):
        message = f"{at.name} is worked out inside srun, so each node gets its own name, and the job hangs."
        yield at.finding("master-address-invalid", message, "set it in the batch script, before srun.", severity)
    elif NODE_LIST in str(at.value):
        message = f"{at.name} is Slurm's list of all the nodes, such as gpu[1-2], which is no host name."
        fix = 'take its first: $(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1).'
        yield at.finding("master-address-invalid", message, fix, severity)
    elif is_loopback(re.sub(r"(?<!:):\d+$", "", text)):
        message = f"{at.name} is {text}, which on each node means that node itself."
        yield at.finding("master-address-invalid", message, fix, severity)
    elif text and not has_port and malformed(text):
        message = f"{at.name} is {text.rpartition('@')[2]!r:.80}, which is not a bare address or host name."
        yield at.finding("master-address-invalid", message, fix, severity)
