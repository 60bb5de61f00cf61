"""Loads what tokenizing needs of a model: its config, and its tokenizer with a job's tokens and chat template."""

import copy
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from transformers import (
    AutoConfig,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from mnlaunch.compat.transformers import processors
from mnlaunch.data.splits import Options
from mnlaunch.families.adapter import SavedAdapter
from mnlaunch.families.vision import VISION
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.option_types import as_list

TEMPLATE_SUFFIXES = (".jinja", ".j2")  # by which TRL tells a template file from a model


@dataclass(frozen=True)
class Model:
    """What tokenizing needs of a model: no weights."""

    name: str  # of whatever gave the chat template
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    processor: ProcessorMixin | None = None  # a multimodal model's

    @property
    def multimodal(self) -> bool:
        """Whether its template takes each content as a list of parts."""
        return self.processor is not None

    @classmethod
    def load(
        cls,
        name: str,
        options: Options,
        hub_options: Mapping[str, object],
        given: PreTrainedTokenizerBase | ProcessorMixin | None = None,
    ) -> "Model":
        """Loads a model's config and tokenizer, with the changes that SFTTrainer would make to its own tokenizer.

        Args:
            name: The model's folder or hub name.
            options: TRL's options, of which `special_tokens`, `eos_token` and `chat_template_path` are applied.
            hub_options: Further arguments for `from_pretrained`, such as the revision.
            given: A script's own tokenizer or processor. It is copied, and not changed.
        """
        config = _load(AutoConfig, name, "model_name_or_path", hub_options)
        processor = copy.deepcopy(given) if given is not None else load_processor(name, config, hub_options)
        tokenizer = processor.tokenizer if isinstance(processor, ProcessorMixin) else processor
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
        add_special_tokens(tokenizer, options)
        if eos := options.get("eos_token"):
            if eos not in tokenizer.get_vocab():
                message = f"eos_token is {eos!r:.80}, which is no token of {name}."
                raise Failure(
                    Finding("invalid-value", message, "give a token that ends a turn, or add it to special_tokens.")
                )
            tokenizer.eos_token = eos
        if template := options.get("chat_template_path"):
            take_template(tokenizer, template)
        pad = options.get("pad_token")
        if pad and pad not in tokenizer.get_vocab():
            message = f"pad_token is {pad!r:.80}, which is no token of {name}."
            raise Failure(Finding("invalid-value", message, "remove it, or add it to special_tokens."))
        return cls(template or name, config, tokenizer, processor if isinstance(processor, ProcessorMixin) else None)

    @cached_property
    def identity(self) -> object:
        """Everything about the model that decides a row's tokens, for a cache key."""
        tokenizer = self.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend is not None else repr(sorted(tokenizer.get_vocab().items()))
        switches = {}
        for key, value in tokenizer.init_kwargs.items():
            if isinstance(value, bool) and key not in ("is_local", "local_files_only"):
                switches[key] = value
        settings = [type(tokenizer).__name__, tokenizer.chat_template, tokenizer.special_tokens_map, switches]
        model = [self.config.is_encoder_decoder, self.multimodal, self.vocabulary_size, tokenizer.truncation_side]
        return hashlib.sha256(rules.encode()).hexdigest(), settings, model

    @cached_property
    def vocabulary_size(self) -> int:
        """The number of valid token ids. The embedding may be padded, or may yet grow by a template's tokens."""
        return max(getattr(self.config.get_text_config(), "vocab_size", 0), len(self.tokenizer))


def load_processor(
    name: str, config: PreTrainedConfig, hub_options: Mapping[str, object]
) -> PreTrainedTokenizerBase | ProcessorMixin:
    """A multimodal model's processor where it can be loaded, and else the model's tokenizer."""
    if "vision_config" in config.sub_configs:
        load = processors.load if config.model_type in VISION else AutoProcessor.from_pretrained
        try:
            return load(name, **hub_options)
        except (OSError, ValueError, ImportError):  # text needs neither its files nor its libraries
            pass
    return _load(AutoTokenizer, name, "model_name_or_path", hub_options)


def adapters_processor(
    adapter: SavedAdapter, base: str, hub_options: Mapping[str, object]
) -> PreTrainedTokenizerBase | ProcessorMixin | None:
    """The tokenizer that was saved with an adapter, which has the chat template that it was trained with, or None."""
    if not adapter.has_tokenizer:
        return None
    config = _load(AutoConfig, base, "base_model_name_or_path", hub_options)
    return load_processor(str(adapter.folder), config, {"trust_remote_code": hub_options.get("trust_remote_code")})


def _load(
    kind: type[AutoConfig | AutoTokenizer], name: str, option: str, hub_options: Mapping[str, object]
) -> PreTrainedConfig | PreTrainedTokenizerBase:
    """Calls `kind.from_pretrained`. `option` is the job's option that gave `name`, for the fix."""
    try:
        return kind.from_pretrained(name, **hub_options)
    except (OSError, ValueError, ImportError) as problem:
        reason = str(problem).strip().partition("\n")[0]
        fix = f"give {option} a folder with config.json and a tokenizer's files, or a hub name."
        message = f"Cannot read the config and tokenizer of {name}: {reason}"
        raise Failure(Finding("path-missing", message, fix)) from None


def add_special_tokens(tokenizer: PreTrainedTokenizerBase, options: Options) -> None:
    """Applies `special_tokens`. A token that the tokenizer has already keeps its id."""
    whole = tokenizer.get_added_vocab()
    missing = [token for token in as_list(options.get("special_tokens") or []) if token not in whole]
    tokenizer.add_tokens(missing, special_tokens=True)


def is_template_file(path: str) -> bool:
    """Whether `chat_template_path` names a file, and not a model."""
    return path.endswith(TEMPLATE_SUFFIXES) or os.path.isfile(path)


def take_template(tokenizer: PreTrainedTokenizerBase, path: str) -> None:
    """Applies `chat_template_path`: a file's template, or another model's with its added tokens and its end token."""
    if is_template_file(path):
        tokenizer.chat_template = _read_template(path)
        return
    source = _load(AutoTokenizer, path, "chat_template_path", {})
    if not source.chat_template:
        message = f"chat_template_path is {path}, which has no chat template."
        raise Failure(Finding("chat-template-missing", message, "name an instruct model, or a .jinja file."))
    vocabulary = tokenizer.get_vocab()
    tokenizer.chat_template = source.get_chat_template()
    tokenizer.add_tokens([token for token in source.added_tokens_decoder.values() if token.content not in vocabulary])
    tokenizer.eos_token = source.eos_token


def _read_template(path: str) -> str:
    """A template file's text. TRL reads the file too, so one that TRL would misread is refused."""
    try:
        if not path.endswith(TEMPLATE_SUFFIXES):
            raise ValueError("TRL takes a file for a template only if its name ends in .jinja or .j2")
        template = Path(path).read_text(encoding="utf-8")
        if template.startswith("\ufeff"):
            raise ValueError("it starts with a byte-order mark, which would be trained and saved with it")
    except (OSError, ValueError) as problem:
        message = f"Cannot read the chat template: {getattr(problem, 'strerror', None) or problem}."
        fix = "give chat_template_path a .jinja file in plain UTF-8, or a model."
        code = "path-missing" if isinstance(problem, FileNotFoundError) else "file-unreadable"
        raise Failure(Finding(code, message, fix, file=path)) from None
    return template
