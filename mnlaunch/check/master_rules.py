"""Rules for the rendezvous: will every node dial the same address and port, and find node 0 there?"""

import ipaddress
import re
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches

from mnlaunch.check.cluster_rules import has_one_branch_a_node, multinode_severity, passed_at_launch
from mnlaunch.check.setups import LaunchSetup
from mnlaunch.check.shell_values import NODE_LIST, PER_TASK, TASK_RANK
from mnlaunch.check.sources import Setting
from mnlaunch.findings import Finding, Severity
from mnlaunch.preflight.checks.master import malformed

# The flags that make torchrun's nodes meet.
_TORCHRUN_FLAGS = (
    "nnodes",
    "nproc_per_node",
    "node_rank",
    "master_addr",
    "master_port",
    "local_addr",
    "max_restarts",
    "rdzv_backend",
    "rdzv_endpoint",
    "rdzv_id",
    "rdzv_conf",
    "standalone",
)


def master_findings(setup: LaunchSetup) -> Iterator[Finding]:
    """Faults in a launch's master address, port and rendezvous settings."""
    yield from _port(setup)
    yield from _rendezvous_id(setup)
    yield from _backend(setup)
    yield from _exported_address(setup)
    yield from _launcher_address(setup)


def misspelt_torchrun_flag(setup: LaunchSetup) -> Finding | None:
    """The first misspelling of a rendezvous flag. A flag that resembles none of them may be a newer torch's."""
    if not setup.launch or setup.tool != "torchrun":
        return None
    for at in setup.launch.flags.values():
        name = at.name.lstrip("-").replace("-", "_")
        if not at.name.startswith("--") or not name.isascii():
            continue
        if any(flag.startswith(name) for flag in _TORCHRUN_FLAGS):  # argparse also takes the beginning of a flag
            continue
        guesses = get_close_matches(name, _TORCHRUN_FLAGS, n=1, cutoff=0.85)
        if guesses:
            return at.finding("unknown-key", f"torchrun has no flag {at.name}.", f"did you mean --{guesses[0]}?")
    return None


def is_loopback(host: str) -> bool:
    """Whether an address or host name means "this machine" wherever it is used. Nothing is looked up."""
    try:
        address = ipaddress.ip_address(host.strip(" []"))
    except ValueError:
        return host.strip().lower() in ("localhost", "localhost.localdomain")
    return address.is_loopback or address.is_unspecified


def _port(setup: LaunchSetup) -> Iterator[Finding]:
    at = setup.flags["main_process_port"]
    if setup.tool == "python" and setup.exported("MASTER_ADDR"):  # each task is a rank
        at = setup.exported("MASTER_PORT")
    text = str(at.value)
    endpoint = re.fullmatch(r".*:([^:\]]+)", str(setup.flags["rdzv_endpoint"].value))
    if endpoint:
        at = setup.flags["rdzv_endpoint"]
        text = endpoint[1]
    elif setup.tool == "torchrun" and setup.flags["rdzv_endpoint"]:  # torchrun then ignores --master_port
        return
    port = replace(at, value=text).number

    fix = "give one port, from 1024 to 65535, that is the same on every node."
    severity = multinode_severity(setup)
    if port is not None and not 0 <= port <= 65535:
        yield at.finding("invalid-value", f"{at.name} has port {port:.0f}, which does not exist.", fix)
    elif severity and (port == 0 or _differs_by_node(setup, text)) and not setup.starts_nodes_itself:
        how = "is 0" if port == 0 else f"is worked out {_where(setup)}"
        message = f"The master port ({at.name}) {how}, so each machine picks its own, and they never meet."
        yield at.finding("invalid-value", message, fix, severity)


def _differs_by_node(setup: LaunchSetup, value: str) -> bool:
    """Whether the nodes of one run certainly get different values."""
    launch = setup.launch
    if not (launch and setup.script) or setup.shares_one_host:
        return False
    if launch.step:
        # With more nodes than a launcher expects, the tasks may form several runs, each with a master of its own.
        is_one_run = not (setup.machines and launch.step.nodes and launch.step.nodes > setup.machines)
        return PER_TASK in value or (TASK_RANK in value and is_one_run)
    # A script that starts no other node is run once on each. One for rank 0 alone may tell the others its values.
    is_run_on_each_node = not (setup.script.reaches_other_nodes or setup.directives or launch.in_background)
    rank = setup.flags["machine_rank"]
    is_for_node_0 = rank.count == 0 or (not rank and setup.flags["rdzv_backend"].value != "c10d")
    return PER_TASK in value and is_run_on_each_node and not is_for_node_0


def _where(setup: LaunchSetup) -> str:
    return "inside srun" if setup.step else "in a script that each node runs"


def _rendezvous_id(setup: LaunchSetup) -> Iterator[Finding]:
    at = setup.flags["rdzv_id"]
    severity = multinode_severity(setup)
    if severity and _differs_by_node(setup, str(at.value)) and setup.flags["rdzv_backend"].value == "c10d":
        message = f"Each node draws its own {at.name}, so they never meet."
        yield at.finding("invalid-value", message, "use $SLURM_JOB_ID.", severity)


def _backend(setup: LaunchSetup) -> Iterator[Finding]:
    """torchrun's --rdzv_backend. Plugins may register other names, so only the collectives' are certainly wrong."""
    if not setup.launch or setup.tool != "torchrun":
        return
    at = setup.launch.flags["rdzv_backend"]
    if (at.text or "").lower() in ("nccl", "gloo", "mpi"):
        message = f"{at.name} is {at.text}, which is a backend for collectives, not for the rendezvous."
        yield at.finding("invalid-value", message, "use c10d or static.")


def _exported_address(setup: LaunchSetup) -> Iterator[Finding]:
    """MASTER_ADDR, where srun starts Python itself and each task is a rank."""
    if setup.tool == "python" and (setup.machines or 1) > 1:
        fix = "give node 0's address, the same on every node."
        yield from _invalid_address(setup, setup.exported("MASTER_ADDR"), fix, "error")


def _launcher_address(setup: LaunchSetup) -> Iterator[Finding]:
    """The address that accelerate or torchrun is given."""
    severity = multinode_severity(setup)
    if not severity or setup.tool not in ("accelerate", "torchrun", "deepspeed") or setup.starts_nodes_itself:
        return
    at = setup.flags["rdzv_endpoint"] or setup.flags["main_process_ip"]
    flag = "main_process_ip" if setup.tool == "accelerate" else "master_addr"
    fix = f"give node 0's address, the same on every node, as {flag} or --{flag}."

    standalone = setup.flags["standalone"]
    if standalone:
        message = "With --standalone each node holds its own rendezvous, so they never meet."
        yield standalone.finding("master-address-invalid", message, f"remove it, and {fix}", severity)
        return
    if passed_at_launch(setup, flag):
        return
    if setup.shares_one_host and (at or setup.tool == "torchrun"):  # loopback, torchrun's default, is right there
        return
    if _may_be_node_0_alone(setup) and not _is_own_address(setup, at):
        severity = "warning"

    if at.value:
        if not setup.launch and "$" in str(at.value):  # the config may be a template that a script fills in
            severity = "warning"
        yield from _invalid_address(setup, at, fix, severity)
        return

    message = f"{flag} is not set, so the nodes cannot find each other."
    sees_command_and_config = setup.launch and (setup.accelerate or setup.tool == "torchrun")
    if not sees_command_and_config:
        message += " That is fine if it is given at launch or in accelerate's default config."
        severity = "warning"
    at = at or setup.flags["num_machines"]
    yield at.finding("master-address-missing", message, fix, severity)


def _may_be_node_0_alone(setup: LaunchSetup) -> bool:
    """Whether this is a script outside Slurm, which may be node 0's own, or be run several times on one machine."""
    if not (setup.launch and setup.script) or setup.step or setup.directives:
        return False
    return not setup.flags["machine_rank"].count


def _is_own_address(setup: LaunchSetup, at: Setting) -> bool:
    """Whether each node gets another host. Node 0's own branch of a script may well name node 0."""
    host = str(at.value).partition(":")[0]
    return _differs_by_node(setup, host) and not _is_branch_of_node_0(setup)


def _is_branch_of_node_0(setup: LaunchSetup) -> bool:
    return has_one_branch_a_node(setup) and not setup.flags["machine_rank"].count


def _invalid_address(setup: LaunchSetup, at: Setting, fix: str, severity: Severity) -> Iterator[Finding]:
    text = at.text or ""
    without_port = re.sub(r"(?<!:):\d+$", "", text)
    takes_port = at.name.replace("-", "_").endswith("rdzv_endpoint")
    if _is_own_address(setup, at):
        message = f"{at.name} is worked out {_where(setup)}, so each node gets its own name, and the job hangs."
        if setup.step:
            fix = "set it in the batch script, before srun."
    elif NODE_LIST in str(at.value):
        message = f"{at.name} is Slurm's list of all the nodes, such as gpu[1-2], which is no host name."
        fix = 'take its first: $(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1).'
    elif is_loopback(without_port) and not _is_branch_of_node_0(setup):
        message = f"{at.name} is {text}, which on each node means that node itself."
    elif text and not takes_port and malformed(text):
        without_credentials = text.rpartition("@")[2]
        message = f"{at.name} is {without_credentials!r:.80}, which is not a bare address or host name."
    else:
        return
    yield at.finding("master-address-invalid", message, fix, severity)
