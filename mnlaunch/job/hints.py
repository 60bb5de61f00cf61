"""Guesses what an unknown key was meant to be: a misspelling, a misplaced key, or another tool's name."""

from mnlaunch.job.document import KeyPath
from mnlaunch.job.retired import RETIRED
from mnlaunch.job.schema import Job, folded, keys_of, section_of

# What accelerate, torchrun, DeepSpeed and other trainers call the same thing.
_OTHER_NAMES = {
    "cluster.nodes": "num_machines nnodes num_nodes",
    "cluster.procs_per_node": "num_processes nproc_per_node gpus_per_node gpus num_gpus",
    "cluster.master_addr": "main_process_ip master master_ip",
    "cluster.master_port": "main_process_port port",
    "cluster.hosts": "hostfile",
    "parallel.tp": "tensor_parallel tensor_parallel_size tp_size autotp_size",
    "parallel.cp": "context_parallel context_parallel_size cp_size sequence_parallel_degree",
    "parallel.zero_stage": "zero",
    "method": "rl stage training_type",
    "parallel.shard_nodes": "hybrid_shard hsdp dp_shard_size dp_replicate_size",
    "precision": "mixed_precision",
    "batch.global": "train_batch_size global_batch_size batch_size accumulation",
    "batch.micro": "micro_batch_size train_micro_batch_size_per_gpu",
    "train.model_name_or_path": "model model_name base_model",
    "train.dataset_name": "dataset data data_path train_file pretraining_dataset",
    "train.dataset_streaming": "streaming",
    "train.test_split_size": "val_size val_set_size",
    "train.assistant_only_loss": "train_on_responses_only",
    "train.learning_rate": "lr",
    "train.num_train_epochs": "epochs num_epochs",
    "train.max_length": "seq_len sequence_len cutoff_len",
    "train.lora_r": "lora_rank",
    "train.lora_target_modules": "lora_target target_modules",
    "train.lora_modules_to_save": "additional_target modules_to_save",
    "train.use_peft": "adapter finetuning_type use_lora",
    "train.use_dora": "peft_use_dora",
    "train.use_rslora": "peft_use_rslora",
    "train.use_bnb_nested_quant": "double_quantization bnb_4bit_use_double_quant",
    "train.packing": "sample_packing neat_packing",
    "train.optim": "optimizer",
    "train.lr_scheduler_type": "lr_scheduler scheduler",
    "train.per_device_eval_batch_size": "eval_batch_size",
    "train.dataset_num_proc": "preprocessing_num_workers dataset_processes",
    "train.dataset_overlong": "excess_length_strategy",
    "train.attn_implementation": "flash_attention flash_attn",
    "train.chat_template_path": "chat_template template",
    "train.beta": "pref_beta rl_beta dpo_beta",
    "train.model_revision": "revision_of_model",
}
# Names that mean something else inside one section.
_NAMES_IN_SECTION = {("parallel", "stage"): "parallel.zero_stage", ("cluster", "address"): "cluster.master_addr"}
# Other tools' keys that no key means the same as, each with its fix.
_ADVICE = {
    "train_on_inputs": "to train only the answers, set train.assistant_only_loss to true.",
    "train_on_prompt": "to train only the answers, set train.assistant_only_loss to true.",
    "lora_target_linear": "set train.lora_target_modules to all-linear.",
    "quantization_bit": "set train.load_in_4bit or train.load_in_8bit to true.",
    "max_samples": "give an entry of train.datasets a `split` such as train[:1000].",
    "evals_per_epoch": "set train.eval_strategy to epoch, or to steps with eval_steps.",
    "saves_per_epoch": "set train.save_strategy to epoch, or to steps with save_steps.",
    "unfrozen_parameters": "list what is not to be trained in train.freeze.",
    "bos_token": "remove it: a job keeps the tokenizer's own.",
    "image_min_pixels": "remove it: the model's processor decides that.",
    "dataset_dir": "give the data's whole path in train.dataset_name.",
}
# The options that a job refuses, and that are therefore never suggested.
_NEVER_MEANT = ("local_rank", "fsdp", "fsdp_config", "parallelism_config", "use_cpu")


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
    section = _section_holding(path)
    if (section, name) in _NAMES_IN_SECTION:
        return _NAMES_IN_SECTION[section, name]
    for key, other_names in _OTHER_NAMES.items():
        if name in other_names.split():
            return key
    if name in _ADVICE or name in RETIRED:
        return None
    guess = _mistyped(name, [valid for valid in sections[section] if valid not in _NEVER_MEANT])
    return _dotted_key(section, guess) if guess else None


def _mistyped(name: str, valid_names: list[str]) -> str | None:
    """The valid name that differs from this one by a slip of the finger, or by two in a long name.

    A name that is merely alike is often another tool's key with another meaning, so it gets no guess.
    """
    letters = name[:200].replace("_", "")
    allowed = 1 if len(letters) < 12 else 2
    slips = {valid: _slips(letters, valid.replace("_", ""), allowed) for valid in valid_names}
    closest = min(slips, key=slips.__getitem__, default=None)
    if closest is None or slips[closest] > allowed:
        return None
    differs_in_a_digit = name.rstrip("0123456789") == closest.rstrip("0123456789")  # adam_beta3 is no adam_beta2
    return None if differs_in_a_digit and name[-1].isdigit() else closest


def _slips(typed: str, valid: str, most: int) -> int:
    """The letters to add, remove, replace or swap to get from one name to the other, or `most + 1` if it takes more."""
    while typed and typed[:1] == valid[:1]:
        typed, valid = typed[1:], valid[1:]
    if not typed or not valid:
        return min(len(typed) + len(valid), most + 1)
    if most == 0:
        return 1
    rests = [(typed[1:], valid), (typed, valid[1:]), (typed[1:], valid[1:])]
    if typed[:2] == valid[1::-1]:
        rests.append((typed[2:], valid[2:]))
    return 1 + min(_slips(one, other, most - 1) for one, other in rests)


def fix_for(path: KeyPath, options: list[str]) -> str | None:
    """The fix for an unknown key, or None if there is no guess. The arguments are those of `meant`."""
    if path == ("train", "use_kernels"):  # it is spelt like use_liger_kernel, which is another feature
        return "for kernels from the hub, write `model_init_kwargs: {use_kernels: true}`."
    key = meant(path, options)
    if key is None:
        name = folded(str(path[-1]))
        return RETIRED[name].fix if name in RETIRED else _ADVICE.get(name)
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
