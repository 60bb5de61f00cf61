"""Whether every node can read the job's inputs and write its output."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mnlaunch.artifacts.room import SaveSchedule
from mnlaunch.findings import Finding
from mnlaunch.preflight.checks.words import distinct, grouped, names, node_list, size
from mnlaunch.preflight.facts import Facts
from mnlaunch.preflight.storage import InputPath, Output

_LITTLE_SPACE = 1 << 30
_CHECKPOINT_PER_MODEL = 7  # 16-bit weights, their fp32 copy and two Adam moments

_OUTPUT_FIXES = {
    "disk-full": "free some space, or set train.output_dir to a larger disk.",
    "storage-hung": "check the mounts there.",
}


class _Sighting(NamedTuple):
    """One input, as one node found it."""

    node: Facts
    found: InputPath


def _sightings(nodes: Sequence[Facts]) -> list[_Sighting]:
    sightings = []
    for node in nodes:
        sightings += [_Sighting(node, found) for found in node.inputs or ()]
    return sightings


def check_inputs(nodes: Sequence[Facts]) -> list[Finding]:
    """Check that every node has the model, the data and the script."""
    findings = []
    hung = [node for node in nodes if node.inputs is None]
    if hung:
        message = "The file system that holds the model, the data or the script does not answer."
        findings.append(Finding("storage-hung", message, "check the mounts there.", nodes=names(hung)))
    by_key: dict[str, list[_Sighting]] = {}
    for sighting in _sightings(nodes):
        by_key.setdefault(sighting.found.key, []).append(sighting)
    for key, sightings in by_key.items():
        findings += _check_input(key, sightings)
    return findings


def _check_input(key: str, sightings: Sequence[_Sighting]) -> list[Finding]:
    having = [node for node, found in sightings if found.readable]
    lacking = [sighting for sighting in sightings if not sighting.found.readable]
    if not lacking:
        return []
    example = lacking[0].found
    if example.may_be_hub_name and not having:
        return _hub_problems(lacking)

    lacking_nodes = [sighting.node for sighting in lacking]
    message = f"{key}: {example.path} is missing or unreadable on {node_list(lacking_nodes)}."
    fix = f"correct {key}; a relative path starts from the folder that mnlaunch runs in."
    if having:
        message += f" It is there on {node_list(having, 3)}."
        fix = f"copy or mount it on {node_list(lacking_nodes)}, and start mnlaunch in the same folder on every node."
    return [Finding("path-missing", message, fix, nodes=names(lacking_nodes))]


def _hub_problems(sightings: Sequence[_Sighting]) -> list[Finding]:
    findings = []
    for problem in distinct(found.hub_problem for _, found in sightings if found.hub_problem):
        affected = names(node for node, found in sightings if found.hub_problem == problem)
        findings.append(replace(problem, nodes=affected))
    return findings


def check_output(nodes: Sequence[Facts], outputs: Sequence[Output]) -> list[Finding]:
    """Check that every node can write in output_dir, and has room there. `outputs` are by rank."""
    findings = []
    failed = [node for node in nodes if outputs[node.rank].problem]
    for group in grouped(failed, lambda node: outputs[node.rank].problem).values():
        output = outputs[group[0].rank]
        message = f"output_dir: cannot write in {output.path}: {output.problem}."
        fix = _OUTPUT_FIXES.get(output.code, "set train.output_dir to a folder that every node can write in.")
        findings.append(Finding(output.code, message, fix, nodes=names(group)))
    return findings + _check_space(nodes, outputs)


def _check_space(nodes: Sequence[Facts], outputs: Sequence[Output]) -> list[Finding]:
    inputs = [sighting.found for sighting in _sightings(nodes)]
    adapter_sizes = [found.adapter_checkpoint_bytes for found in inputs if found.adapter_checkpoint_bytes is not None]
    if adapter_sizes:  # the frozen weights are never written
        result = "adapter"
        checkpoint_bytes = max(adapter_sizes)
        result_bytes = checkpoint_bytes // _CHECKPOINT_PER_MODEL
    else:
        result = "model"
        result_bytes = max((found.weight_bytes for found in inputs), default=0)
        checkpoint_bytes = result_bytes * _CHECKPOINT_PER_MODEL

    saves = next((found.saves for found in inputs if found.saves), SaveSchedule())
    needed = saves.peak_bytes(result_bytes, checkpoint_bytes)
    wanted = max(_LITTLE_SPACE, needed)
    short = [node for node in nodes if not outputs[node.rank].problem and outputs[node.rank].free_bytes < wanted]
    if not short:
        return []
    tightest = min((outputs[node.rank] for node in short), key=lambda output: output.free_bytes)
    message = f"output_dir: {tightest.path} has {size(tightest.free_bytes)} free."
    if result_bytes:
        message += f" The {result} takes {size(result_bytes)}, and a checkpoint up to {size(checkpoint_bytes)}."
        message += f" With the checkpoints that are kept, the run needs up to {size(needed)}."
    has_script = any(found.key == "script" for found in inputs)  # it may train an adapter without saying so
    cannot_save_result = nodes[0] in short and outputs[0].free_bytes < result_bytes  # which node 0 does
    fatal = cannot_save_result and not has_script
    fix = _OUTPUT_FIXES["disk-full"]
    if saves.most_at_once > 2:
        fix += " Or keep fewer checkpoints, with train.save_total_limit."
    return [Finding("disk-full", message, fix, "error" if fatal else "warning", names(short))]


def check_sharing(nodes: Sequence[Facts], path: str, sees: Sequence[bool]) -> list[Finding]:
    """Warn if output_dir is not shared. `sees` says, by rank, whether a node saw node 0's marker in `path`."""
    if all(sees):
        return []
    apart = [node for node in nodes if not sees[node.rank]]
    message = (
        f"A file written in {path} on {nodes[0].name} does not appear on {node_list(apart)}. Each node keeps only its "
        "own part of a checkpoint, so the run can be resumed only on the same layout, with every node at the same "
        "rank. The final model goes to node 0."
    )
    fix = "to survive a lost node or change the layout, set train.output_dir to storage that all nodes mount."
    return [Finding("output-not-shared", message, fix, "warning", names(apart))]
