"""The built-in trainers' options: TRL's, and the few that mnlaunch adds."""

import dataclasses
import enum
import pkgutil
import typing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformers import TrainingArguments
from trl import ModelConfig, ScriptArguments

from mnlaunch.job.option_types import as_bool
from mnlaunch.methods import DEFAULT_METHOD, METHODS, MethodSpec
from mnlaunch.training import option_checks
from mnlaunch.training.config_file import with_config_file
from mnlaunch.training.flags import FlagParser, is_given, method_in, types_of


@dataclass
class JobArguments:
    """What a job sets outside `train`, as flags for a plain launch."""

    method: str = field(
        default=DEFAULT_METHOD.name,
        metadata={"help": "The trainer. It decides the other options.", "choices": list(METHODS)},
    )
    sequence_parallel: bool | None = field(
        default=None, metadata={"help": "Under TP, split activations along the sequence between the TP blocks."}
    )
    mlp_tiles: int | None = field(
        default=None, metadata={"help": "Run each MLP on this many chunks of the sequence in turn, to save memory."}
    )

    def rank_settings(self) -> dict[str, Any]:
        """The fields of `RankConfig` that were given as flags."""
        settings: dict[str, Any] = {}
        if self.sequence_parallel is not None:
            settings["sequence_parallel"] = self.sequence_parallel
        if self.mlp_tiles is not None:
            settings["mlp_tiles"] = max(self.mlp_tiles, 1)  # 0 means no tiling too
        return settings


@dataclass
class EverydayArguments:
    """What would take a script in TRL: changes to the model, and what happens at each evaluation."""

    special_tokens: list[str] | None = field(
        default=None,
        metadata={"help": "Added to the tokenizer. Their embeddings are trained and saved, also under LoRA."},
    )
    freeze: list[str] | None = field(
        default=None,
        metadata={"help": "Globs over the parameters or modules not to train. A leading ! takes some back."},
    )
    sample_prompts: list[str] | None = field(
        default=None, metadata={"help": "Answered greedily at each evaluation, and logged."}
    )
    sample_max_new_tokens: int = field(default=128, metadata={"help": "The most tokens of such an answer."})
    early_stopping_patience: int | None = field(
        default=None, metadata={"help": "Stop after this many evaluations that do not improve metric_for_best_model."}
    )
    early_stopping_threshold: float = field(default=0.0, metadata={"help": "A smaller gain does not count as one."})


@dataclass
class DataArguments(EverydayArguments, ScriptArguments):
    """TRL's options for the data set, and mnlaunch's own: those above, and those for mixtures, checks and images."""

    datasets: list[str] | None = field(
        default=None, metadata={"help": "A mixture in place of dataset_name: each entry is a path, or JSON."}
    )
    test_split_size: float | None = field(
        default=None, metadata={"help": "The share, or the number, of rows to hold out for evaluation."}
    )
    dataset_accept: list[str] | None = field(
        default=None, metadata={"help": "Codes of findings on the data that are to be warnings, not errors."}
    )
    dataset_skip_invalid: int = field(
        default=0, metadata={"help": "Leave out up to this many bad rows, and list them."}
    )
    dataset_overlong: str | None = field(
        default=None,
        metadata={"help": "What to do with a row that is longer than max_length.", "choices": ["cut", "drop", "error"]},
    )
    dataset_image_folder: str | None = field(
        default=None, metadata={"help": "Where the relative paths of images start. By default, at their data file."}
    )
    image_max_pixels: int | None = field(
        default=None, metadata={"help": "Scale a larger image down to this area, for a model that takes any size."}
    )
    freeze_vision_tower: bool | None = field(
        default=None, metadata={"help": "On images, train only the language model: not the tower, nor its projector."}
    )


class ParsedOptions(NamedTuple):
    """The flags of a built-in trainer. `training` is of the method's config class, such as SFTConfig."""

    data: DataArguments
    training: TrainingArguments
    model: ModelConfig
    job: JobArguments


def groups_of(method: MethodSpec) -> tuple[type, ...]:
    """The dataclasses whose fields a job of this method can set under `train`."""
    return DataArguments, pkgutil.resolve_name(method.config_class), ModelConfig


def parse_flags(argv: list[str]) -> ParsedOptions:
    """Reads the flags, and any `--config FILE`. Making the training options joins the process group."""
    argv = with_config_file(argv)
    method = method_in(argv)
    parsed = ParsedOptions(*FlagParser((*groups_of(method), JobArguments), method).parse(argv))
    given = {name: value for group in parsed for name, value in vars(group).items() if is_given(name, argv)}
    option_checks.check_flags(method.name, given)
    resume = as_bool(parsed.training.resume_from_checkpoint)
    if resume is not None:  # and not a path
        parsed.training.resume_from_checkpoint = resume
    return parsed


def option_kinds() -> dict[str, dict[str, str]]:
    """Each option's kind of value, under "shared" or under the method that has it.

    `make generated` records this, so that a job file can be checked without importing TRL.
    """
    by_method = {name: _kinds(groups_of(method)) for name, method in METHODS.items()}
    shared = {}
    for name, kind in by_method[DEFAULT_METHOD.name].items():
        if all(kinds.get(name) == kind for kinds in by_method.values()):
            shared[name] = kind
    recorded = {"shared": shared}
    for method, kinds in by_method.items():
        recorded[method] = {name: kind for name, kind in kinds.items() if name not in shared}
    return recorded


def _kinds(groups: tuple[type, ...]) -> dict[str, str]:
    kinds: dict[str, str] = {}
    for group in groups:
        hints = typing.get_type_hints(group)
        for option in dataclasses.fields(group):
            if option.init:
                kinds[option.name] = _kind(hints[option.name], option)
    return dict(sorted(kinds.items()))


def _kind(hint: Any, option: dataclasses.Field[Any]) -> str:
    """An option's choices as "a|b", or its types as "list or str"."""
    members = types_of(hint) - {type(None)}
    choices = option.metadata.get("choices")
    for member in members:
        if issubclass(member, enum.Enum):
            choices = [choice.value for choice in member]
    if choices and all(isinstance(choice, str) for choice in choices):
        return "|".join(choices)
    if option.name == "datasets":  # the job has its own checks for a mixture
        return "any"
    if list[float] in typing.get_args(hint):
        return "numbers"
    names = [kind.__name__ for kind in (dict, list, bool, int, float, str) if kind in members]
    return " or ".join(names) or "any"
