"""The built-in SFT's options: TRL's, and the few that mnlaunch adds."""

import dataclasses
import enum
import types
import typing
from dataclasses import dataclass, field

from trl import ModelConfig, ScriptArguments, SFTConfig, TrlParser

from mnlaunch.findings import Finding, UsageError, nearest
from mnlaunch.job.train import RENAMED, as_bool, options


@dataclass
class ParallelArguments:
    sequence_parallel: bool = field(
        default=False, metadata={"help": "Under TP, split activations along the sequence between the TP regions."}
    )


GROUPS = (ScriptArguments, SFTConfig, ModelConfig)


def parse_options(argv: list[str]) -> tuple[typing.Any, typing.Any, typing.Any]:
    """TRL's data, training and model options. Parsing the training options joins the process group."""
    flags = []
    for word, following in zip(argv, [*argv[1:], "--"], strict=False):
        name, equals, value = word.partition("=")
        if name.startswith("--"):
            name = "--" + RENAMED.get(name[2:].replace("-", "_"), name[2:])
            # TRL's parser wants a value after --bf16, which people have always written bare.
            if not equals and following.startswith("--") and options().get(name[2:]) == "bool":
                equals, value = "=", "true"
        flags.append(name + equals + value)
    unlimited = {"--max_length=null", "--max_length=None"}
    parser = TrlParser((*GROUPS, ParallelArguments), allow_abbrev=False)
    data, args, model, parallel, unknown = parser.parse_args_and_config(
        [flag for flag in flags if flag not in unlimited], return_remaining_strings=True
    )
    if unknown:
        name = unknown[0].partition("=")[0]
        guess = nearest(name.lstrip("-"), option_kinds())
        fix = f"did you mean --{guess}?" if guess else "see --help."
        raise UsageError(Finding("unknown-key", f"{name} is not an option of TRL's SFT.", fix))
    if unlimited & set(flags):
        args.max_length = None
    if as_bool(args.resume_from_checkpoint) is not None:
        args.resume_from_checkpoint = as_bool(args.resume_from_checkpoint)
    args.sequence_parallel = parallel.sequence_parallel
    return data, args, model


def option_kinds() -> dict[str, str]:
    """What the job file needs to check `train` without importing TRL."""
    kinds: dict[str, str] = {}
    for group in GROUPS:
        hints = typing.get_type_hints(group)
        kinds |= {item.name: _kind(hints[item.name], item) for item in dataclasses.fields(group) if item.init}
    return dict(sorted(kinds.items()))


def _kind(hint: typing.Any, item: dataclasses.Field[typing.Any]) -> str:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    members = [member for member in (typing.get_args(hint) if is_union else [hint]) if member is not type(None)]
    choices = item.metadata.get("choices")
    if isinstance(members[0], type) and issubclass(members[0], enum.Enum):
        choices = [member.value for member in members[0]]
    if choices and all(isinstance(choice, str) for choice in choices):
        return "|".join(choices)
    return members[0].__name__ if len(members) == 1 and members[0] in (bool, int, float, str) else "any"
