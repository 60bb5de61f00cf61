"""Imports Axolotl's data sets: where they are, how their rows become text, and which tokens are trained."""

import os
import re
from dataclasses import dataclass, replace
from string import Formatter
from typing import Literal

from mnlaunch.check.importing.tools import common, templates
from mnlaunch.check.importing.tools.common import Entry, column, literal, optional
from mnlaunch.check.importing.tools.config import OtherKeys, ToolConfig, refuse
from mnlaunch.check.importing.tools.templates import ALPACA_PREAMBLE, ALPACA_PREAMBLE_WITH_INPUT
from mnlaunch.check.sources import Setting

# What a data set's rows are once they are read.
RowKind = Literal["text", "instruction", "chat", "pair", "unknown"]


@dataclass(frozen=True)
class _PromptStyle:
    """How an instruction becomes a prompt. Each part is a template over {system}, {instruction} and {input}."""

    system: str
    with_input: str
    without_input: str


_STYLES = {
    "instruct": _PromptStyle(
        "{system}\n\n",
        "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
        "### Instruction:\n{instruction}\n\n### Response:\n",
    ),
    "chat": _PromptStyle(
        "SYSTEM: {system}\n", "USER: {instruction}\n{input}\nASSISTANT:", "USER: {instruction}\nASSISTANT:"
    ),
    "chatml": _PromptStyle(
        "<|im_start|>system\n{system}<|im_end|>\n",
        "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n",
    ),
    "phi": _PromptStyle(
        "<|system|>\n{system}<|end|>\n",
        "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
        "<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
    ),
}
# The types with Alpaca's prompt: the columns of the instruction and the input, and the answer's template.
_INSTRUCTION_TYPES = {
    "alpaca": ("instruction", "input", "{output}"),
    "gpteacher": ("instruction", "input", "{response}"),
    "oasst": ("INSTRUCTION", None, "{RESPONSE}"),
    "jeopardy": ("question", "category", "what is {answer}"),
}
# DPO's types are LAYOUT.VARIANT. Each variant has the columns that may hold its prompt, and its two answers.
_PAIR_LAYOUTS = {"chatml": templates.CHATML, "llama3": templates.LLAMA3}
_PAIR_VARIANTS = {
    "default": (("prompt", "input", "question", "instruction"), "chosen", "rejected"),
    "intel": (("question",), "chosen", "rejected"),
    "icr": (("input",), "chosen", "rejected"),
    "prompt_pairs": (("prompt",), "chosen", "rejected"),
}
_PAIRS_OF_CONVERSATIONS = re.compile(r"(chatml|llama3)\.(argilla_chat|ultra)|chat_template\.argilla_chat")
_TEMPLATES = {
    "chatml": templates.CHATML,
    "llama3": replace(templates.LLAMA3, trims=True),
    "gemma": replace(templates.GEMMA, trims=True),
    "phi_3": templates.PHI3,
    "alpaca": replace(templates.ALPACA, has_bos=True),
}
_OVERLONG = {"drop": "drop", "truncate": "cut", "raise": "error"}
_OTHER_ENTRY_KEYS = OtherKeys.of(
    harmless="preprocess_shards trust_remote_code",
    lost={
        "the job trains on all the rows of its split": "shards shards_idx skip",
        "the job keeps each message as it is": "drop_system_message split_thinking",
        "the job trains or masks a turn as a whole": "message_field_training_detail",
    },
)


def carry_data(config: ToolConfig) -> bool:
    """Set the job's data sets, masks, lengths and packing. Returns whether it has rows to evaluate on."""
    draft = config.draft
    pretraining = config.take("pretraining_dataset")
    entries: list[tuple[Entry, Setting]] = []
    kinds: set[RowKind] = set()
    chats = []
    if isinstance(pretraining.value, str):
        entries.append(({"path": pretraining.value, "format": {"text": "{text}"}}, pretraining))
        kinds.add("text")
        training = []
    else:
        training = config.entries("pretraining_dataset" if pretraining else "datasets")
    evaluation = config.entries("test_datasets")
    for dataset in [*training, *evaluation]:
        entry = _location(dataset)
        kind = _carry_form(config, dataset, entry, default_type="pretrain" if pretraining else "")
        kinds.add(kind)
        if kind == "chat":
            chats.append(dataset)
        if dataset in evaluation:
            entry["evaluation"] = True
        entries.append((entry, dataset.at))
    common.carry_datasets(draft, entries)

    if config.is_on("streaming") or pretraining:
        draft.set("train.dataset_streaming", True, pretraining or config.take("streaming"))
    if not config.is_on("shuffle_merged_datasets", default=True):
        draft.skip(config.take("shuffle_merged_datasets"), "the job shuffles its rows at each epoch")
    _carry_chat_template(config, chats)
    _carry_masks(config, kinds)
    _carry_lengths(config, kinds, is_pretraining=bool(pretraining))
    for dataset in [*training, *evaluation]:
        dataset.list_unread(_OTHER_ENTRY_KEYS)
    return bool(evaluation) or common.carry_held_out(config, "val_set_size")


def _location(dataset: ToolConfig) -> Entry:
    """The keys of an entry that say where its rows are."""
    path = dataset.text("path")
    if not path:
        refuse(dataset.at, f"{dataset.at.name} has no path.", "add it.")
    entry: Entry = {"path": path}
    files = dataset.take("data_files").value
    builder = dataset.text("ds_type")
    if files and builder and os.path.isdir(path):  # Axolotl then takes the files' names as they stand
        entry["path"] = builder
    if files:
        entry["data_files"] = files
    for name in ("name", "revision", "split"):
        if dataset.has(name):
            entry[name] = dataset.text(name)
    return entry


def _carry_form(config: ToolConfig, dataset: ToolConfig, entry: Entry, default_type: str) -> RowKind:
    """Add to the entry how its rows are read, by the data set's `type`."""
    at = dataset.take("type")
    is_dpo = config.draft.get("method") == "dpo"
    if isinstance(at.value, dict):
        section = dataset.section("type")
        entry["format"] = _own_pair_format(section) if is_dpo else _own_instruction_format(section)
        section.list_unread()
        return "pair" if is_dpo else "instruction"

    name = dataset.text("type", default_type)
    base, _, style = name.partition(":")
    if not name or name == "passthrough.default":  # rows of tokens, or pairs in TRL's form
        return "unknown"
    if is_dpo and (kind := _carry_pair_form(dataset, entry, name)):
        return kind
    if not is_dpo and base in _INSTRUCTION_TYPES and (style or "instruct") in _STYLES:
        entry["format"] = _alpaca_format(base, _STYLES[style or "instruct"])
        return "instruction"
    if not is_dpo and name in ("completion", "pretrain"):
        entry["format"] = {"text": column(dataset.text("field") or dataset.text("text_column", "text"))}
        return "text"
    if not is_dpo and base in ("chat_template", "sharegpt"):
        messages = dataset.text("field_messages", "messages" if base == "chat_template" else "conversations")
        _carry_conversation(config, dataset, entry, messages)
        return "chat"
    reason = "mnlaunch does not know that type, so the rows are read by their columns' names, with another prompt"
    config.draft.skip(at, reason, "compare the rows that `mnlaunch data` shows, and give the entry a `format`.")
    return "unknown"


def _substituted(template: str, parts: dict[str, str], at: Setting) -> str:
    """One of Python's format strings as a template of `format`, with `parts` in place of its fields."""
    try:
        pieces = list(Formatter().parse(template))
    except ValueError as problem:
        refuse(at, f"{at.name} is no format string: {problem}.", "double each brace that is meant as text.")
    result = ""
    for text, name, _spec, _conversion in pieces:
        result += literal(text)
        if name is None:
            continue
        if name not in parts:
            refuse(at, f"{at.name} has the field {{{name:.40}}}.", f"use only {', '.join(map(column, parts))}.")
        result += parts[name]
    return result


def _alpaca_format(name: str, style: _PromptStyle) -> Entry:
    instruction, more, answer = _INSTRUCTION_TYPES[name]
    parts = {"instruction": column(instruction), "input": column(more or "")}
    prompts = [(style.system + style.without_input).format(system=ALPACA_PREAMBLE, **parts)]
    if more:
        prompts.insert(0, (style.system + style.with_input).format(system=ALPACA_PREAMBLE_WITH_INPUT, **parts))
    return {"prompt": prompts, "completion": answer}


def _own_instruction_format(section: ToolConfig) -> Entry:
    """A `type` that is a mapping. A row's own system text comes before `system_prompt`."""
    parts = {name: column(section.text(f"field_{name}", name)) for name in ("instruction", "input")}

    def template(name: str, default: str, fields: dict[str, str]) -> str:
        return _substituted(section.text(name, default), fields, section.take(name) or section.at)

    with_input = template("format", "{instruction} {input} ", parts)
    without_input = template("no_input_format", "{instruction} ", parts)
    own_system = template("system_format", "{system}", {"system": column(section.text("field_system", "system"))})
    fixed_system = ""
    if section.has("system_prompt"):
        fixed_system = template("system_format", "{system}", {"system": literal(section.text("system_prompt"))})

    turns = [without_input]
    if parts["input"] in with_input:
        turns.insert(0, with_input)
    elif section.has("field_input") and with_input != without_input:
        section.draft.skip(section.take("format"), "it has no {input}, so no_input_format is used for every row")
    prompts = [system + turn for system in (own_system, fixed_system) for turn in turns]
    return {"prompt": list(dict.fromkeys(prompts)), "completion": column(section.text("field_output", "output"))}


def _own_pair_format(section: ToolConfig) -> Entry:
    parts = {name: column(section.text(f"field_{name}", name)) for name in ("prompt", "system", "chosen", "rejected")}

    def template(name: str, fields: dict[str, str]) -> str:
        key = f"{name}_format"
        return _substituted(section.text(key, column(name)), fields, section.take(key) or section.at)

    prompts = [template("prompt", {"prompt": parts["prompt"], "system": system}) for system in (parts["system"], "")]
    answers = {name: template(name, {name: parts[name]}) for name in ("chosen", "rejected")}
    return {"prompt": list(dict.fromkeys(prompts)), **answers}


def _carry_pair_form(dataset: ToolConfig, entry: Entry, name: str) -> RowKind | None:
    """DPO's named types. None for one that is not in the tables."""
    layout_name, _, variant = name.partition(".")
    if layout_name in _PAIR_LAYOUTS and variant in _PAIR_VARIANTS:
        layout = _PAIR_LAYOUTS[layout_name]
        questions, chosen, rejected = _PAIR_VARIANTS[variant]
        assert layout.system
        system = "{system}".join(layout.system)
        turns = [column(question).join(layout.user) + layout.assistant[0] for question in questions]
        end = layout.assistant[1]
        prompts = [start + turn for turn in turns for start in (system, "")]
        if variant == "default":  # no column is certain, so a row with none of them is left without a prompt
            prompts.append("")
        entry["format"] = {"prompt": prompts, "chosen": column(chosen) + end, "rejected": column(rejected) + end}
        return "pair"

    has_prompt = name in ("chat_template", "chat_template.default")
    if not has_prompt and not _PAIRS_OF_CONVERSATIONS.fullmatch(name):
        return None
    entry["format"] = {name: column(dataset.text(f"field_{name}", name)) for name in ("chosen", "rejected")}
    if has_prompt:  # under this name, a prompt of text becomes the user's turn
        entry["format"] = {"question": column(dataset.text("field_messages", "messages")), **entry["format"]}
    elif layout_name in _PAIR_LAYOUTS:
        templates.keep_models_template(dataset.draft, dataset.take("type"), "TRL's DPO takes no other chat template")
    _carry_turns(dataset, entry)
    return "chat"


def _carry_conversation(config: ToolConfig, dataset: ToolConfig, entry: Entry, messages: str) -> None:
    if config.has("processor_type") or config.is_on("skip_prepare_dataset"):  # other columns may hold its images
        if messages != "messages":
            entry["rename"] = {messages: "messages"}
    else:
        entry["format"] = {"messages": column(messages), "tools": optional(dataset.text("field_tools", "tools"))}
    _carry_turns(dataset, entry)

    roles = dataset.names("roles_to_train")
    standard_roles = {entry.get("roles", {}).get(role, role) for role in roles}
    if standard_roles - {"gpt", "assistant"} and not config.is_on("train_on_inputs"):
        fix = "to train every turn, set assistant_only_loss to false."
        config.draft.skip(dataset.take("roles_to_train"), "the job trains the assistant's turns", fix)
    for name in ("train_on_eos", "train_on_eot"):
        if dataset.text(name, "turn") != "turn":
            config.draft.skip(dataset.take(name), "the job trains the token that ends each trained turn")


def _carry_turns(dataset: ToolConfig, entry: Entry) -> None:
    """The keys and roles that the turns have in place of the standard ones."""
    mappings = dataset.section("message_property_mappings")
    turn_keys = {mappings.text(new): new for new in mappings.set_keys()}
    for name, new in (
        ("message_field_role", "role"),
        ("message_field_content", "content"),
        ("message_field_training", "train"),
    ):
        if dataset.has(name):
            turn_keys[dataset.text(name)] = new
    turn_keys[dataset.text("field_thinking", "reasoning_content")] = dataset.text(
        "template_thinking_key", "reasoning_content"
    )
    section = dataset.section("roles")
    roles = {old: new for new in section.set_keys() for old in section.names(new)}
    for key, renames in (("turn_keys", turn_keys), ("roles", roles)):
        changed = {old: new for old, new in renames.items() if old != new}
        if changed:
            entry[key] = changed


def _carry_chat_template(config: ToolConfig, chats: list[ToolConfig]) -> None:
    """A data set may name its own template, but a job has one."""
    draft = config.draft
    config.take("chat_template", "chat_template_jinja", "eot_tokens")  # a turn's end is found in the template
    choices = {}
    for dataset in chats:
        owner = dataset if dataset.has("chat_template") or dataset.has("chat_template_jinja") else config
        choices[owner.text("chat_template"), owner.text("chat_template_jinja")] = owner
    if not choices:
        if config.text("chat_template", "tokenizer_default") != "tokenizer_default":
            message = "chat_template is left out: no data set goes through it. The saved model keeps its own."
            draft.note(message, "", config.take("chat_template"))
        return

    ((name, jinja), owner), *others = choices.items()
    for _, other in others:
        at = other.take("chat_template_jinja", "chat_template") or other.at
        draft.skip(at, "a job has one chat template, which is that of the first data set")
    at = owner.take("chat_template_jinja", "chat_template")
    if jinja and name in ("", "jinja"):
        if jinja.endswith((".jinja", ".j2")) and draft.get("method") != "dpo":
            draft.set("train.chat_template_path", jinja, at)
        else:
            templates.carry_template(draft, jinja, at)
    elif name in _TEMPLATES and not config.has("processor_type"):
        templates.carry_template(draft, _TEMPLATES[name].jinja(), owner.take("chat_template"))
    elif name not in ("", "tokenizer_default"):
        templates.keep_models_template(draft, owner.take("chat_template"))


def _carry_masks(config: ToolConfig, kinds: set[RowKind]) -> None:
    draft = config.draft
    at = config.take("train_on_inputs")
    if draft.get("method") == "dpo":
        return
    if common.carry_training_on_prompts(config, "train_on_inputs"):
        return
    comment = "" if at else "Axolotl's default"
    if "instruction" in kinds:
        draft.set("train.completion_only_loss", True, at, comment)
    if kinds & {"chat", "unknown"}:
        draft.set("train.assistant_only_loss", True, at, comment)


def _carry_lengths(config: ToolConfig, kinds: set[RowKind], is_pretraining: bool) -> None:
    draft = config.draft
    packs = config.is_on("sample_packing") and draft.get("method") != "dpo"
    if packs:
        draft.set("train.packing", True, config.take("sample_packing"))
        if not is_pretraining:
            config.keep_defaults({"train.dataloader_drop_last": True})
        if not config.is_on("eval_sample_packing", default=True) and _evaluates(config):
            draft.set("train.eval_packing", False, config.take("eval_sample_packing"))
    config.take("eval_sample_packing")
    if is_pretraining and not (config.is_on("pretrain_multipack_attn", default=True) and packs):
        draft.set("train.packing", True, config.take("pretraining_dataset"))
        draft.set("train.packing_strategy", "wrapped", config.take("pretraining_dataset"))

    at = config.take("excess_length_strategy")
    if kinds == {"text"}:  # Axolotl splits long texts, and a job does so when it packs
        if not draft.has("train.packing"):
            draft.set("train.packing", True, comment="so that long texts are split, as Axolotl splits them")
            message = "The job packs its texts, which is how it splits long ones. A step may then hold more tokens."
            draft.note(message, "", config.take("datasets"))
        return
    if at and at.value not in list(_OVERLONG):
        refuse(at, f"{at.name} must be one of {', '.join(_OVERLONG)}.", "correct it.")
    draft.set("train.dataset_overlong", _OVERLONG[at.value or "drop"], at, "" if at else "Axolotl's default")
    if "text" in kinds:
        at = replace(config.take("datasets"), name="The splitting of long plain texts")
        draft.skip(at, "dataset_overlong holds for all of a mixture", "split the texts beforehand.")


def _evaluates(config: ToolConfig) -> bool:
    return config.has("test_datasets") or bool(config.number("val_set_size"))
