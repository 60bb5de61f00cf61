"""Imports LLaMA-Factory's data sets, which its job names and a dataset_info.json describes, and its template."""

import os
from dataclasses import dataclass, replace

from mnlaunch.check.importing.tools import common, templates
from mnlaunch.check.importing.tools.common import Entry, column, literal, optional
from mnlaunch.check.importing.tools.config import MAX_ENTRIES, ToolConfig, refuse
from mnlaunch.check.importing.tools.templates import EOS, TurnLayout
from mnlaunch.check.inputs import find_on_disk
from mnlaunch.check.loose_json import parse_json
from mnlaunch.check.sources import Setting, SourceFile
from mnlaunch.job.document import wrong_file
from mnlaunch.job.text import read_text

INFO_FILE = "dataset_info.json"


@dataclass(frozen=True)
class _Template:
    """One of LLaMA-Factory's templates.

    Attributes:
        eos: The token that it makes the tokenizer's end-of-sequence token.
    """

    layout: TurnLayout
    eos: str = ""


_QWEN_SYSTEM = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
_VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
_TEMPLATES = {
    "default": _Template(TurnLayout(("System: ", f"{EOS}\n"), ("Human: ", f"{EOS}\n"), ("Assistant:", EOS), "\n")),
    "alpaca": _Template(replace(templates.ALPACA, system=("", ""), default_system=f"{templates.ALPACA_PREAMBLE}\n\n")),
    "vicuna": _Template(TurnLayout(("", ""), ("USER: ", " "), ("ASSISTANT:", EOS), default_system=_VICUNA_SYSTEM)),
    "empty": _Template(TurnLayout(("", ""), ("", ""), ("", ""))),
    "chatml": _Template(templates.CHATML, eos="<|im_end|>"),
    "qwen": _Template(replace(templates.CHATML, default_system=_QWEN_SYSTEM), eos="<|im_end|>"),
    "qwen3_nothink": _Template(templates.CHATML, eos="<|im_end|>"),
    "llama3": _Template(templates.LLAMA3, eos="<|eot_id|>"),
    "phi": _Template(replace(templates.PHI3, has_bos=False), eos="<|end|>"),
}
# The tags of ShareGPT's turns, each with the standard key or role and its default. All defaults are read as they are.
_KEY_TAGS = {"role_tag": ("role", "from"), "content_tag": ("content", "value")}
_ROLE_TAGS = {
    "user_tag": ("user", "human"),
    "assistant_tag": ("assistant", "gpt"),
    "system_tag": ("system", "system"),
    "observation_tag": ("tool", "observation"),
    "function_tag": ("function_call", "function_call"),
}


def read_dataset_info(file: str) -> SourceFile:
    """Raises UsageError if the file is no JSON object."""
    text = read_text(file)
    document, _extensions = parse_json(text, file)
    if not isinstance(document.data, dict):
        raise wrong_file(f"A {INFO_FILE} is a JSON object with an entry for each data set.", file)
    return SourceFile(file, "options", text, document)


def carry_data(config: ToolConfig, given_info: SourceFile | None) -> bool:
    """Set the job's data sets, template, masks and packing. Returns whether it has rows to evaluate on."""
    catalog = _Catalog(config, given_info)
    entries = []
    for key in ("dataset", "eval_dataset"):
        names = config.names(key)
        if len(names) > MAX_ENTRIES:
            refuse(config.take(key), f"{key} has more names than the limit of {MAX_ENTRIES}.", "join some files.")
        for name in names:
            entry = catalog.entry(name, config.take(key))
            if key == "eval_dataset":
                entry["evaluation"] = True
            entries.append((entry, config.take(key)))
    _carry_shares(config, [entry for entry, _ in entries if not entry.get("evaluation")])
    common.carry_datasets(config.draft, entries)

    _carry_images(config, catalog)
    if config.text("stage") == "pt":
        _carry_text_packing(config)
    else:
        _carry_template(config, catalog.has_tools)
        _carry_masks(config, catalog)
        _carry_lengths(config)
    return config.has("eval_dataset") or common.carry_held_out(config, "val_size")


class _Catalog:
    """Makes the job's entry for each name in a dataset_info.json.

    Attributes:
        folder: Where the data sets' files are.
        has_images: Whether a data set so far has images.
        has_tools: Whether one has tools.
        has_history: Whether one has earlier turns beside its question.
        has_conversations: Whether one is made of conversations.
    """

    def __init__(self, config: ToolConfig, given_info: SourceFile | None) -> None:
        self._config = config
        self._draft = config.draft
        self.folder = config.text("dataset_dir", "data")
        self._info = given_info
        at = config.take("dataset_dir") or config.at
        if not given_info and (file := find_on_disk(replace(at, value=os.path.join(self.folder, INFO_FILE)))):
            self._info = read_dataset_info(file)
        if self._info and not os.path.isabs(self.folder):
            self.folder = os.path.dirname(self._info.file)
        self._system = config.text("default_system")
        self.has_images = False
        self.has_tools = False
        self.has_history = False
        self.has_conversations = False

    def entry(self, name: str, at: Setting) -> Entry:
        if self.folder == "ONLINE":  # the names are those of data sets on the hub, in Alpaca's form
            description = self._config.section("")
            entry: Entry = {"path": name}
        elif self._info is None:
            at = replace(at, name=f"The data set {name}")
            self._draft.skip(at, f"its {INFO_FILE} is not here", "give that file too, or correct the entry's path.")
            return {"path": f"path/to/{name}.jsonl", **self._window(self._config.section(""))}
        elif name not in self._info.data:
            refuse(at, f"{self._info.file} has no data set {name:.80}.", f"correct the name, or give its {INFO_FILE}.")
        else:
            description = ToolConfig.at_path(self._config.tool, self._draft, self._info, (name,), self._info.data[name])
            entry = self._location(description)
        entry |= self._window(description)
        entry |= self._form(description)
        description.take("ms_hub_url", "om_hub_url", "file_sha1", "file_name")
        description.list_unread()
        return entry

    def _location(self, description: ToolConfig) -> Entry:
        if description.has("hf_hub_url"):
            entry = {"path": description.text("hf_hub_url")}
            for name, key in (("subset", "name"), ("folder", "data_dir")):
                if description.has(name):
                    entry[key] = description.text(name)
            return entry
        elsewhere = description.take("ms_hub_url", "om_hub_url", "script_url", "cloud_file_name")
        if elsewhere or not description.has("file_name"):
            at = elsewhere or description.at
            reason = "a job reads files, or data sets on the Hugging Face hub"
            self._draft.skip(at, reason, "download it, and correct the entry's path.")
            return {"path": f"path/to/{description.at.name}.jsonl"}
        path = os.path.normpath(os.path.join(self.folder, description.text("file_name")))
        if os.path.isdir(path):  # all its files are one split, whatever their names
            return {"path": os.path.join(path, "*")}
        if path.endswith(".txt"):
            return {"path": path, "sample_by": "line"}
        return {"path": path}

    def _window(self, description: ToolConfig) -> Entry:
        """The split, cut to `max_samples`, which holds for each data set by itself."""
        split = description.text("split", "train")
        limits = [self._config.count("max_samples"), description.count("num_samples")]
        if description.has("num_samples"):
            reason = "the job takes that many of the first rows, not a random sample, and repeats none"
            self._draft.skip(description.take("num_samples"), reason, "set the entry's `repeat` for more rows.")
        limit = min(filter(None, limits), default=0)
        if limit and "[" in split:
            self._draft.skip(self._config.take("max_samples") or description.at, "its split is a slice already")
        elif limit:
            split = f"{split}[:{limit}]"
        return {} if split == "train" else {"split": split}

    def _form(self, description: ToolConfig) -> Entry:
        """How a data set's rows are read. A column that its description does not name is not read."""
        columns = description.section("columns")
        formatting = description.text("formatting", "alpaca")
        stage = self._config.text("stage", "sft")
        if description.is_on("ranking") != (stage == "dpo"):
            message = f"The data set {description.at.name:.80} does not fit stage {stage}: only DPO takes `ranking`."
            refuse(description.at, message, "name another data set.")
        if stage == "pt":
            return {"format": {"text": column(columns.text("prompt", "instruction"))}}
        for name in ("videos", "audios"):
            if columns.has(name):
                refuse(columns.take(name), f"The data set has {name}, which a job cannot train on.", "leave it out.")

        entry: Entry = {}
        if formatting == "alpaca":
            new_columns = self._alpaca_columns(columns, has_columns=description.has("columns"))
        elif formatting in ("sharegpt", "openai"):
            self.has_conversations = True
            # Under ShareGPT's name, tools may lack OpenAI's wrapper.
            name = "conversations" if formatting == "sharegpt" else "messages"
            new_columns = {name: column(columns.text("messages", "conversations"))}
            entry = _turn_names(description.section("tags"))
        else:
            at = description.take("formatting")
            refuse(at, f"{at.name} must be alpaca, sharegpt or openai.", "correct it.")
        if stage == "dpo":
            new_columns.pop("output", None)
            new_columns |= {name: column(columns.text(name, name)) for name in ("chosen", "rejected")}
        if columns.has("system"):
            new_columns["system"] = optional(columns.text("system"), self._system)
        elif self._system:
            new_columns["system"] = literal(self._system)
        for name in ("tools", "images"):
            if columns.has(name):
                new_columns[name] = optional(columns.text(name))
        self.has_images |= columns.has("images")
        self.has_tools |= columns.has("tools")
        columns.take("kto_tag", "prompt", "query", "response")
        columns.list_unread()
        return {"format": new_columns, **entry}

    def _alpaca_columns(self, columns: ToolConfig, has_columns: bool) -> Entry:
        """The question is the prompt's and the query's columns, with a line break between them."""
        prompt = column(columns.text("prompt", "instruction"))
        query = columns.text("query", "" if has_columns else "input")
        result: Entry = {"instruction": prompt, "output": column(columns.text("response", "output"))}
        if query:
            result["instruction"] = [f"{prompt}\n{column(query)}", column(query), prompt]
        if columns.has("history"):
            self.has_history = True
            result["history"] = optional(columns.text("history"))
        return result


def _turn_names(tags: ToolConfig) -> Entry:
    """An entry's `turn_keys` and `roles`, for the tags that are not read as they are."""
    entry: Entry = {}
    for key, table in (("turn_keys", _KEY_TAGS), ("roles", _ROLE_TAGS)):
        for tag, (standard, default) in table.items():
            name = tags.text(tag, default)
            if name not in (standard, default):
                entry.setdefault(key, {})[name] = standard
    tags.list_unread()
    return entry


def _carry_shares(config: ToolConfig, entries: list[Entry]) -> None:
    """`interleave_under` draws from each data set by its share until one runs out, as a job's `fraction` does."""
    strategy = config.text("mix_strategy", "concat")
    at = config.take("mix_strategy")
    shares = [Setting(value=share).number for share in config.names("interleave_probs")]
    if strategy == "concat" or len(entries) < 2:
        return
    if shares and (len(shares) != len(entries) or None in shares):
        at = config.take("interleave_probs")
        refuse(at, "interleave_probs must have one number for each data set.", "correct it.")
    if config.is_on("streaming"):
        config.draft.skip(at, "a job cannot mix streams by shares, and takes one after the other")
        return
    for entry, share in zip(entries, shares or [1] * len(entries), strict=True):
        entry["fraction"] = share
    if strategy != "interleave_under":
        reason = "the job has the same shares, but its epoch ends when the first data set runs out"
        config.draft.skip(at, reason, "give the smaller entries a `repeat`.")


def _carry_images(config: ToolConfig, catalog: _Catalog) -> None:
    """On text alone, a job never trains a model's other towers."""
    draft = config.draft
    tower = config.take("freeze_vision_tower")
    projector = config.take("freeze_multi_modal_projector")
    pixels = config.take("image_max_pixels")
    folder = config.text("media_dir", catalog.folder)
    if not catalog.has_images:
        return
    draft.set("train.dataset_image_folder", folder or ".", config.take("media_dir", "dataset_dir", "dataset"))
    is_frozen = config.is_on("freeze_vision_tower", default=True)
    draft.set("train.freeze_vision_tower", is_frozen, tower, "" if tower else f"{config.tool}'s default")
    if config.is_on("freeze_multi_modal_projector", default=True) != is_frozen:
        at = projector or replace(tower, name="The frozen projector")
        draft.skip(at, "the job trains or freezes the projector together with the vision tower", "see train.freeze.")
    if not config.text("template").startswith("gemma3"):  # which gives every image the same size
        draft.set("train.image_max_pixels", pixels.value, pixels)
        config.keep_defaults({"train.image_max_pixels": 768 * 768})


def _carry_template(config: ToolConfig, has_tools: bool) -> None:
    draft = config.draft
    at = config.take("template")
    template = _TEMPLATES.get(config.text("template"))
    if not at:  # LLaMA-Factory then takes the model's own too
        return
    if template is None:
        templates.keep_models_template(draft, at)
    elif has_tools:
        templates.keep_models_template(draft, at, "mnlaunch's copy of that template has no place for tools")
    elif templates.carry_template(draft, template.layout.jinja(), at) and template.eos:
        draft.set("train.eos_token", template.eos, at)
        if config.text("template") == "chatml":  # the others are for models that have their tokens
            common.add_special_tokens(draft, ["<|im_end|>", "<|im_start|>"], at)


def _carry_masks(config: ToolConfig, catalog: _Catalog) -> None:
    draft = config.draft
    on_prompt = config.take("train_on_prompt")
    masks_history = config.is_on("mask_history")
    if draft.get("method") == "dpo":
        return
    if common.carry_training_on_prompts(config, "train_on_prompt"):
        return
    comment = "" if on_prompt else f"{config.tool}'s default"
    draft.set("train.assistant_only_loss", True, on_prompt, comment)
    if catalog.has_history and not masks_history:
        draft.set("train.completion_only_loss", False, comment="so that the answers in `history` are trained too")
    if catalog.has_conversations and masks_history:
        fix = "give the earlier ones `weight: 0`, or write the rows as a prompt and a completion."
        draft.skip(config.take("mask_history"), "the job trains all of the assistant's turns in a conversation", fix)


def _carry_lengths(config: ToolConfig) -> None:
    draft = config.draft
    config.keep_defaults({"train.dataset_overlong": "cut"})
    message = f"A row above max_length loses its end. {config.tool} shortens its prompt and its answer each."
    draft.note(message, "see with `mnlaunch data` whether any is that long.", config.take("cutoff_len") or config.at)
    is_neat = config.is_on("neat_packing")
    if (config.is_on("packing") or is_neat) and draft.get("method") != "dpo":
        draft.set("train.packing", True, config.take("neat_packing" if is_neat else "packing"))
        if not is_neat:
            draft.note("The rows of a pack do not see each other, as under neat_packing.", "", config.take("packing"))


def _carry_text_packing(config: ToolConfig) -> None:
    """Pre-training joins all texts and cuts them into blocks, unless `packing` is off."""
    config.take("template", "train_on_prompt", "mask_history")
    if config.is_on("packing", default=True):
        at = config.take("packing", "stage")
        config.draft.set("train.packing", True, at)
        config.draft.set("train.packing_strategy", "wrapped", at)
    else:
        config.draft.set("train.dataset_overlong", "cut", config.take("packing"))
