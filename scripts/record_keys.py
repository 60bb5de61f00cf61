"""Records the config keys of the installed DeepSpeed and accelerate, which `mnlaunch check` is too quick to import."""

import dataclasses
import enum
import typing
from pathlib import Path

from mnlaunch.configs.files import as_json, write_file

TARGET = Path(__file__).parent.parent / "mnlaunch/validation/known_keys.json"
# Sections that DeepSpeed reads key by key, with the least that makes it read them to the end.
LOOSE = {
    "optimizer": {"type": "adam", "params": {}},
    "scheduler": {"type": "WarmupLR", "params": {}},
    "activation_checkpointing": {},
    "flops_profiler": {},
    "data_types": {},
    "torch_autocast": {},
}


class Spy(dict):
    """A config that notes every key it is asked for."""

    def __init__(self, *args):
        super().__init__(*args)
        self.asked = {}

    def get(self, key, default=None):
        self.asked[key] = {"kind": "bool" if isinstance(default, bool) else "any"}
        if isinstance(default, bool | int | float):
            self.asked[key]["default"] = default
        return super().get(key, default)

    def __contains__(self, key):
        self.asked.setdefault(key, {"kind": "any"})
        return super().__contains__(key)

    def keys(self):
        return self

    def __copy__(self):
        return self


def without_none(hint):
    """X, for `X | None`. Any other type stays as it is."""
    members = typing.get_args(hint)
    if typing.get_origin(hint) is typing.Literal or len(members) != 2 or type(None) not in members:
        return hint
    return next(member for member in members if member is not type(None))


def type_entry(hint):
    """The record of a key that has this type."""
    from pydantic import BaseModel

    if isinstance(hint, type) and issubclass(hint, BaseModel):
        return model_keys(hint)
    if isinstance(hint, type) and issubclass(hint, enum.Enum):
        return {"kind": "int" if issubclass(hint, int) else "any", "choices": [item.value for item in hint]}
    if hint in (bool, int, float):
        return {"kind": hint.__name__}
    return {"kind": "any"}


def model_keys(model):
    """The record of a section that pydantic validates, and that so rejects unknown keys."""
    keys = {}
    for name, field in model.model_fields.items():
        entry = type_entry(without_none(field.annotation))
        if isinstance(field.default, bool | int | float):
            entry["default"] = field.default
        keys[field.alias or name] = entry
        if field.alias and field.alias != name:
            keys[name] = {**entry, "alias_of": field.alias}
    return {"kind": "section", "strict": True, "keys": dict(sorted(keys.items()))}


def deepspeed_keys():
    """Every key of a DeepSpeed config, found by watching DeepSpeed parse one."""
    from deepspeed.runtime import config as source
    from pydantic import BaseModel

    sections = {name: Spy(seed) for name, seed in LOOSE.items()}
    spy = Spy({"train_batch_size": 1, **sections})
    parsed = source.DeepSpeedConfig(spy)
    removed = list(source._REMOVED_TOP_LEVEL_CONFIG_KEYS)
    keys = {name: entry for name, entry in spy.asked.items() if name not in removed}
    # Read by deepspeed.initialize, not by the config's parser.
    keys |= {name: {"kind": "any"} for name in ("sequence_parallel_size", "data_parallel_size")}
    keys |= {name: {"kind": "section", "keys": dict(sorted(part.asked.items()))} for name, part in sections.items()}
    models = {
        "zero_optimization": parsed.zero_config,
        "fp16": parsed.float16_config,
        "bf16": parsed.bfloat16_config,
        "tensor_parallel": parsed.tensor_parallel_config,
        "hybrid_engine": parsed.hybrid_engine,
        "compile": parsed.compile_config,
        "comms_logger": parsed.comms_config.comms_logger,
        **{name: part for name, part in parsed.monitor_config if isinstance(part, BaseModel)},
    }
    keys |= {name: model_keys(type(model)) for name, model in models.items()}
    keys["bfloat16"] = {**keys["bf16"], "alias_of": "bf16"}
    removed += [f"zero_optimization.{name}" for name in source._REMOVED_ZERO_CONFIG_KEYS]
    return {"kind": "section", "keys": dict(sorted(keys.items())), "removed": sorted(removed)}


def accelerate_keys():
    """Every key of an accelerate config, from its dataclass and the flags of `accelerate launch`."""
    from accelerate.commands.config.config_args import ClusterConfig
    from accelerate.commands.launch import launch_command_parser
    from accelerate.utils import DistributedType
    from accelerate.utils.constants import DEEPSPEED_MULTINODE_LAUNCHERS

    parser = launch_command_parser()
    [group] = [
        group for group in parser._action_groups if group.title == "DeepSpeed Arguments" and group._group_actions
    ]
    sharding = [action.dest for action in parser._actions if action.dest.startswith(("fsdp_", "parallelism_config_"))]
    return {
        "keys": sorted(field.name for field in dataclasses.fields(ClusterConfig)),
        "deepspeed_keys": sorted(action.dest for action in group._group_actions),
        "fsdp_keys": sorted({*sharding, "fsdp_ignored_modules"}),  # which has no flag
        "switches": sorted({action.dest for action in parser._actions if action.nargs == 0}),
        "distributed_types": sorted(item.value for item in DistributedType),
        "launchers": DEEPSPEED_MULTINODE_LAUNCHERS,
    }


def recorded():
    """The text of the file."""
    return as_json({"accelerate": accelerate_keys(), "deepspeed": deepspeed_keys()})


if __name__ == "__main__":
    write_file(TARGET, recorded())
