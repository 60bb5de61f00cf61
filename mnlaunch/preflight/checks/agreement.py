"""Whether the nodes hold the same job, software and NCCL settings."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from mnlaunch.findings import Finding, Severity
from mnlaunch.preflight.checks.words import disagreement, grouped, lines, names, node_list
from mnlaunch.preflight.facts import COMPARED_PACKAGES, Facts

# Each rank acts on its own value of these, and NCCL never compares them: ranks that differ hang or corrupt data.
_MUST_AGREE_BY_TOPIC = {
    "algorithm": r"ALGO|(PAT|COLLNET|NVLS|MNNVL)_ENABLE|COLLNET_NODE_THRESHOLD",
    "protocol": r"PROTO|THREAD_THRESHOLDS|P2P_LL_THRESHOLD",
    "channels": r"(MIN|MAX)_(NCHANNELS|NRINGS|CTAS|P2P_NCHANNELS)|NVLS_NCHANNELS|NCHANNELS_PER_NET_PEER",
    "buffers": r"(LL_|LL128_)?BUFFSIZE|(LL128_)?NTHREADS|CHUNK_SIZE|(P2P_NET|NVLS|NVLSTREE_MAX)_CHUNKSIZE",
    "transport": r"NET|NET_PLUGIN|IB_DISABLE|IB_QPS_PER_CONNECTION|SOCKET_(FAMILY|MAGIC|INLINE)",
    "start": r"COMM_ID|OOB_NET_ENABLE|RUNTIME_CONNECT",
}
_MUST_AGREE = re.compile(f"NCCL_({'|'.join(_MUST_AGREE_BY_TOPIC.values())})|OFI_NCCL_PROTOCOL")
_ANY_CASE = {"NCCL_ALGO", "NCCL_PROTO", "NCCL_NET", "OFI_NCCL_PROTOCOL"}
# These name a node's own devices and files, or only affect logging.
_MAY_DIFFER = re.compile(
    r"NCCL_(\w*IFNAME|IB_HCA|IB_\w*GID_INDEX|IB_ADDR_RANGE|HOSTID|MNNVL_(CLIQUE_ID|UUID)|RAS_ADDR|PROXY_CPUSET"
    r"|VERSION|DEBUG\w*|\w*(FILE|FILE_RANK|HOME|DIR|PATH|LIB))"
)
_INSTALLED_BY_PIP = {*COMPARED_PACKAGES, "bitsandbytes"}


def check_agreement(nodes: Sequence[Facts]) -> list[Finding]:
    """Compare the nodes' jobs, versions and NCCL settings."""
    return _jobs(nodes) + _versions(nodes) + _minor_versions(nodes) + _settings(nodes) + _host_ids(nodes)


@dataclass
class _Differences:
    """The keys on which the nodes differ, with a sentence for each, and the nodes that differ from most."""

    sentences: dict[str, str] = field(default_factory=dict)
    outliers: list[Facts] = field(default_factory=list)

    def finding(self, code: str, fix: str, severity: Severity = "error") -> Finding:
        return Finding(code, lines(self.sentences.values()), fix, severity, names(self.outliers))


def _compare(nodes: Sequence[Facts], keys: Iterable[str], value_of: Callable[[str, Facts], str]) -> _Differences:
    differences = _Differences()
    for key in sorted(set(keys)):
        text, outliers = disagreement(nodes, partial(value_of, key))
        if outliers:
            differences.sentences[key] = f"{key} is {text}."
            differences.outliers += outliers
    return differences


def _commonest(values: Iterable[str | None]) -> str | None:
    value, _ = Counter(values).most_common(1)[0]
    return value


def _jobs(nodes: Sequence[Facts]) -> list[Finding]:
    keys = {key for node in nodes for key in node.job}
    differences = _compare(nodes, keys, lambda key, node: node.job.get(key, "not set"))
    text, outliers = disagreement([node for node in nodes if _script_digest(node)], _script_digest)
    if outliers and "script" not in differences.sentences:
        differences.sentences["script"] = f"The script's contents differ: its SHA-256 starts with {text}."
        differences.outliers += outliers
    if not differences.outliers:
        return []
    fix = f"give {node_list(differences.outliers)} the same job file, script and --set flags as the others."
    return [differences.finding("job-mismatch", fix)]


def _script_digest(node: Facts) -> str:
    return next((found.digest for found in node.inputs or () if found.digest), "")


def _required_version(package: str, node: Facts) -> str:
    """The part of a version that must agree."""
    version = node.versions.get(package, "not installed")
    if package == "python":
        return ".".join(version.split(".")[:2])
    return version


def _versions(nodes: Sequence[Facts]) -> list[Finding]:
    packages = {package for node in nodes for package in node.versions} - {"driver"}
    differences = _compare(nodes, packages, _required_version)
    if not differences.outliers:
        return []
    usual = {}
    for package in differences.sentences:
        usual[package] = _commonest(node.versions.get(package) for node in nodes)
    fix = f"use the same environment or image on {node_list(differences.outliers)} as on the others."
    if all(usual.values()) and set(usual) <= _INSTALLED_BY_PIP:
        pins = shlex.join(f"{package}=={version}" for package, version in usual.items())
        fix = f"run `pip install {pins}` on {node_list(differences.outliers)}."
    return [differences.finding("version-mismatch", fix)]


def _minor_versions(nodes: Sequence[Facts]) -> list[Finding]:
    """Python's patch release and the GPU driver, which may differ."""
    keys = ["driver"]
    if len({_required_version("python", node) for node in nodes}) == 1:  # or else it is an error already
        keys.append("python")
    compared = [node for node in nodes if "driver" in node.versions] or nodes
    differences = _compare(compared, keys, lambda key, node: node.versions.get(key, "unknown"))
    if not differences.outliers:
        return []
    fix = "this usually works; use the same image on every node to rule it out."
    return [differences.finding("version-mismatch", fix, "warning")]


def _settings(nodes: Sequence[Facts]) -> list[Finding]:
    strict = []
    lenient = []
    for name in {name for node in nodes for name in node.env}:
        if not name.startswith(("NCCL_", "OFI_NCCL_", "FI_")) or _MAY_DIFFER.fullmatch(name):
            continue
        if _MUST_AGREE.fullmatch(name):
            strict.append(name)
        else:
            lenient.append(name)
    return _compare_settings(nodes, strict, "error") + _compare_settings(nodes, lenient, "warning")


def _compare_settings(nodes: Sequence[Facts], variables: Sequence[str], severity: Severity) -> list[Finding]:
    differences = _compare(nodes, variables, _setting_as_nccl_reads_it)
    if not differences.outliers:
        return []
    commands = []
    for name in differences.sentences:
        usual = _commonest(node.env.get(name) for node in nodes)
        commands.append(f"export {name}={shlex.quote(usual)}" if usual else f"unset {name}")
    where = node_list(differences.outliers)
    fix = f"run `{'; '.join(commands)}` on {where}, and look in ~/.nccl.conf and /etc/nccl.conf."
    return [differences.finding("env-mismatch", fix, severity)]


def _setting_as_nccl_reads_it(name: str, node: Facts) -> str:
    value = node.env.get(name, "")
    if not value or (value == "0" and name.endswith("_DISABLE")):
        return "not set"
    return value.lower() if name in _ANY_CASE else value


def _host_ids(nodes: Sequence[Facts]) -> list[Finding]:
    """NCCL would try to reach another machine's ranks through shared memory."""
    findings = []
    for host_id, group in grouped(nodes, lambda node: node.env.get("NCCL_HOSTID")).items():
        if host_id is not None and len({node.machine for node in group}) > 1:
            message = f"NCCL_HOSTID is {host_id!r} on {node_list(group)}, so NCCL takes them for one machine."
            fix = "unset NCCL_HOSTID, or give each machine its own value."
            findings.append(Finding("env-mismatch", message, fix, nodes=names(group)))
    return findings
