"""Guesses what an unknown key was meant to be: a misspelling, a misplaced key, or another tool's name."""

from mnlaunch.findings import nearest
from mnlaunch.job.document import KeyPath
from mnlaunch.job.schema import Job, keys_of, section_of

# What accelerate, torchrun, DeepSpeed and other trainers call the same thing.
_OTHER_NAMES = {
    "cluster.nodes": "num_machines nnodes num_nodes",
    "cluster.procs_per_node": "num_processes nproc_per_node gpus_per_node gpus num_gpus",
    "cluster.master_addr": "main_process_ip master master_ip",
    "cluster.master_port": "main_process_port port",
    "cluster.hosts": "hostfile",
    "parallel.tp": "tensor_parallel tensor_parallel_size tp_size autotp_size",
    "parallel.cp": "context_parallel context_parallel_size cp_size sequence_parallel_degree",
    "parallel.zero_stage": "zero stage",
    "method": "rl training_type",
    "parallel.shard_nodes": "hybrid_shard hsdp dp_shard_size dp_replicate_size",
    "precision": "mixed_precision",
    "batch.global": "train_batch_size global_batch_size batch_size accumulation",
    "batch.micro": "micro_batch_size train_micro_batch_size_per_gpu",
    "train.model_name_or_path": "model model_name base_model",
    "train.dataset_name": "dataset data data_path train_file",
    "train.dataset_streaming": "streaming",
    "train.test_split_size": "val_size val_set_size",
    "train.assistant_only_loss": "train_on_responses_only",
    "train.learning_rate": "lr",
    "train.num_train_epochs": "epochs num_epochs",
    "train.max_length": "seq_len sequence_len cutoff_len",
}


def meant(path: KeyPath, options: list[str]) -> str | None:
    """The dotted job key that was most likely meant, or None.

    Args:
        path: The key as the file has it.
        options: The valid names under `train`.
    """
    name = str(path[-1]).lower().replace("-", "_")
    sections = _names_by_section(options)
    for section, names in sections.items():
        if name in names:
            return _dotted_key(section, name)
        prefix, dot, inner = name.partition(".")
        if dot and prefix == section and inner in names:  # `parallel.tp: 2`, written on one line
            return _dotted_key(section, inner)
    for key, other_names in _OTHER_NAMES.items():
        if name in other_names.split():
            return key
    section = _section_holding(path)
    guess = nearest(name, sections[section])
    return _dotted_key(section, guess) if guess else None


def fix_for(path: KeyPath, options: list[str]) -> str | None:
    """The fix for an unknown key, or None if there is no guess. The arguments are those of `meant`."""
    if path == ("train", "use_kernels"):  # it is spelt like use_liger_kernel, which is another feature
        return "for kernels from the hub, write `model_init_kwargs: {use_kernels: true}`."
    key = meant(path, options)
    if key is None:
        return None
    section, _, name = key.rpartition(".")
    if section == _section_holding(path):
        return f"did you mean {name}?"
    if name == path[-1]:
        return f"move it under `{section}`." if section else "move it to the top level, with no indentation."
    place = f"indented under `{section}`" if section else "at the top level"
    return f"did you mean `{name}`, {place}?"


def _names_by_section(options: list[str]) -> dict[str, list[str]]:
    """The valid keys of each section. The top level is the section ""."""
    sections = {}
    for key in keys_of(Job):
        model = section_of(Job, key)
        if model:
            sections[key] = list(keys_of(model))
    sections[""] = list(keys_of(Job))
    sections["train"] = options
    return sections


def _section_holding(path: KeyPath) -> str:
    return str(path[0]) if len(path) > 1 else ""


def _dotted_key(section: str, name: str) -> str:
    return f"{section}.{name}" if section else name
