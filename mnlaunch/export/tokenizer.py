"""The exported tokenizer: the one that the model was trained with, complete, and the tokens at which it stops."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from mnlaunch.artifacts.fingerprints import Fingerprint, tokenizer_files
from mnlaunch.artifacts.inputs import CHAT_TEMPLATE, RunInput
from mnlaunch.export import files
from mnlaunch.export.origin import Origin
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.option_types import as_list
from mnlaunch.training.stop_tokens import ends_of_turn

_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "*.model",
    "*.tiktoken",
    "*.spm",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates",
)
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_RESTORE = "restore the tokenizer's files, or export a checkpoint of that run."


@dataclass(frozen=True)
class SavedTokenizer:
    """A folder's tokenizer. `loaded` is None for one with code of its own, which is not run."""

    folder: Path
    loaded: PreTrainedTokenizerBase | None

    @classmethod
    def of_source(cls, source: Path, origin: Origin) -> "SavedTokenizer | None":
        """The tokenizer that was saved with a trained model. None if none was, and an error if it is incomplete."""
        if not tokenizer_files(source):
            return None
        files.read_json(source / "tokenizer_config.json")
        tokenizer = cls._load(source)
        if CHAT_TEMPLATE in origin.inputs and tokenizer.loaded is not None and not tokenizer.loaded.chat_template:
            message = "The model was trained with a chat template, and its tokenizer has lost it."
            raise Failure(Finding("export-failed", message, _RESTORE, file=str(source)))
        return tokenizer

    @classmethod
    def of_base(cls, base: Path, origin: Origin) -> "SavedTokenizer":
        """The base's tokenizer, for a model that was saved without one. It must be the one that was trained with."""
        tokenizer = cls._load(base)
        changes = origin.tokenizer_changes(base)
        if CHAT_TEMPLATE in origin.inputs and tokenizer.loaded is not None:
            template = RunInput.of_value("", tokenizer.loaded.chat_template).fingerprint
            if not template.matches(Fingerprint(**origin.inputs[CHAT_TEMPLATE])):
                changes.append("The chat template is another.")
        if changes:
            lines = ["The model has no tokenizer, and its base's is not the one that it was trained with:", *changes]
            raise Failure(Finding("input-mismatch", "\n  ".join(lines), _RESTORE))
        return tokenizer

    @classmethod
    def _load(cls, folder: Path) -> "SavedTokenizer":
        def refusal(message: str) -> Failure:
            return Failure(Finding("export-failed", message, _RESTORE, file=str(folder)))

        found = tokenizer_files(folder)
        for file in found:
            if not file.stat().st_size and file.name != "merges.txt":
                raise refusal(f"The tokenizer's {file.name} is empty.")
        settings = folder / "tokenizer_config.json"
        if settings in found and "auto_map" in files.read_json(settings):
            return cls(folder, None)
        try:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as problem:  # `tokenizers` raises plain exceptions
            raise refusal(f"Its tokenizer does not load: {' '.join(str(problem).split()):.200}") from None
        # Without its files, a tokenizer loads with an empty vocabulary.
        vocabularies = {"tokenizer.json", *loaded.vocab_files_names.values()}
        if loaded.vocab_files_names and not any((folder / name).is_file() for name in vocabularies):
            raise refusal("It has no tokenizer.json, and no other vocabulary.")
        return cls(folder, loaded)

    def copy_to(self, folder: Path) -> None:
        own_names = self.loaded.vocab_files_names.values() if self.loaded is not None else ()
        files.copy(self.folder, [*_FILES, *own_names], folder)

    def ends_of_turn(self) -> list[int]:
        """The tokens with which the chat template ends the assistant's turn."""
        return [] if self.loaded is None else ends_of_turn(self.loaded)

    def add_stop_tokens(self, config: dict[str, Any], folder: Path) -> None:
        """Makes generation stop at the tokenizer's end token and at the end of a turn.

        An adapter has no generation config, and its base's may know neither.

        Args:
            config: The language model's config, which is changed in place.
            folder: The export, whose generation_config.json is changed or made.
        """
        if self.loaded is None:
            return
        path = folder / "generation_config.json"
        generation = {key: config[key] for key in _SPECIAL_IDS if config.get(key) is not None}
        if path.exists():
            generation = files.read_json(path)
        stops = _stop_tokens(generation)

        end_of_text = self.loaded.eos_token_id
        if end_of_text is not None and end_of_text not in _stop_tokens(config):
            config["eos_token_id"] = end_of_text
        if end_of_text is not None and end_of_text not in stops:
            stops.insert(0, end_of_text)
        stops += [token for token in self.ends_of_turn() if token not in stops]

        if stops != _stop_tokens(generation):
            generation["eos_token_id"] = stops
            generation.pop("_from_model_config", None)  # with it, transformers may take the config's again
            files.write_json(path, generation)


def _stop_tokens(settings: dict[str, Any]) -> list[int]:
    given = settings.get("eos_token_id")
    return [] if given is None else list(as_list(given))
