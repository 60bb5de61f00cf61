"""Whether every node can read the job's inputs and write its output."""

from collections.abc import Sequence
from dataclasses import replace

from mnlaunch.findings import Finding
from mnlaunch.preflight.checks.words import grouped, listed, names, size
from mnlaunch.preflight.facts import Facts
from mnlaunch.preflight.storage import Output

_LITTLE_SPACE = 1 << 30
_CHECKPOINT_PER_MODEL = 7  # 16-bit weights, their fp32 copy and two Adam moments


def check_inputs(nodes: Sequence[Facts]) -> list[Finding]:
    findings = []
    if stuck := [node for node in nodes if node.inputs is None]:
        message = "The file system that holds the model, the data or the script does not answer."
        findings.append(Finding("storage-hung", message, "check the mounts there.", nodes=names(stuck)))
    inputs = [(node, one) for node in nodes for one in node.inputs or ()]
    for key in dict.fromkeys(one.key for _, one in inputs):
        having = [node for node, one in inputs if one.key == key and one.readable]
        lacking = [(node, one) for node, one in inputs if one.key == key and not one.readable]
        if lacking and (having or not lacking[0][1].may_be_hub_name):
            who = names(node for node, _ in lacking)
            message = f"{key}: {lacking[0][1].path} is missing or unreadable on {listed(who)}."
            fix = f"correct {key}; a relative path starts from the folder that mnlaunch runs in."
            if having:
                message += f" It is there on {listed(names(having), 3)}."
                fix = f"copy or mount it on {listed(who)}, and start mnlaunch in the same folder on every node."
            findings.append(Finding("path-missing", message, fix, nodes=who))
        else:
            for problem in dict.fromkeys(one.hub_problem for _, one in lacking if one.hub_problem):
                who = names(node for node, one in lacking if one.hub_problem == problem)
                findings.append(replace(problem, nodes=who))
    return findings


def check_output(nodes: Sequence[Facts], outputs: Sequence[Output]) -> list[Finding]:
    findings = []
    broken = [node for node in nodes if outputs[node.rank].problem]
    for problem, group in grouped(broken, lambda node: outputs[node.rank].problem).items():
        message = f"output_dir: cannot write in {outputs[group[0].rank].path}: {problem}."
        fix = "set train.output_dir to a folder that every node can write in."
        findings.append(Finding("path-unwritable", message, fix, nodes=names(group)))
    inputs = [one for node in nodes for one in node.inputs or ()]
    model = max((one.weight_bytes for one in inputs), default=0)
    checkpoint, saved = model * _CHECKPOINT_PER_MODEL, "model"
    if adapters := [one.adapter_checkpoint_bytes for one in inputs if one.adapter_checkpoint_bytes is not None]:
        checkpoint, saved = max(adapters), "adapter"  # the frozen weights are never written
        model = checkpoint // _CHECKPOINT_PER_MODEL
    wanted = max(_LITTLE_SPACE, model + checkpoint)
    if short := [node for node in nodes if node not in broken and outputs[node.rank].free_bytes < wanted]:
        tightest = min((outputs[node.rank] for node in short), key=lambda output: output.free_bytes)
        message = f"output_dir: {tightest.path} has {size(tightest.free_bytes)} free."
        if model:
            message += f" The {saved} takes {size(model)}, and a checkpoint up to {size(checkpoint)}."
        scripted = any(one.key == "script" for one in inputs)  # a script may train an adapter without saying so
        fatal = not scripted and nodes[0] in short and outputs[0].free_bytes < model  # node 0 saves the model
        fix = "free some space, or set train.output_dir to a larger disk."
        findings.append(Finding("disk-full", message, fix, "error" if fatal else "warning", names(short)))
    return findings


def check_sharing(nodes: Sequence[Facts], path: str, sees: Sequence[bool]) -> list[Finding]:
    if all(sees):
        return []
    apart = names(node for node in nodes if not sees[node.rank])
    message = (
        f"A file written in {path} on {nodes[0].name} does not appear on {listed(apart)}. Each node keeps only its "
        "own part of a checkpoint, so the run can be resumed only on the same layout, with every node at the same "
        "rank. The final model goes to node 0."
    )
    fix = "to survive a lost node or change the layout, set train.output_dir to storage that all nodes mount."
    return [Finding("output-not-shared", message, fix, "warning", apart)]
