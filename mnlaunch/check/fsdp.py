"""What an accelerate config and its flags ask of FSDP, version 1 or 2."""

from dataclasses import dataclass

from mnlaunch.check.sources import Setting, Settings, SourceFile

SECTIONS = ("fsdp_config", "parallelism_config")
AXES = ("dp_replicate", "dp_shard", "tp", "cp", "sp")

# FSDP1's sharding strategies, each with the ZeRO stage that shards as much. accelerate also numbers them from 1.
_ZERO_STAGES = {"FULL_SHARD": 3, "SHARD_GRAD_OP": 2, "NO_SHARD": 0, "HYBRID_SHARD": 3, "HYBRID_SHARD_ZERO2": 2}
STRATEGIES = tuple(_ZERO_STAGES)


def flag_name(section: str, key: str) -> str:
    """The launcher flag for a key. accelerate prefixes a key of fsdp_config, and not one of parallelism_config."""
    if section == "fsdp_config" and not key.startswith("fsdp"):
        return f"fsdp_{key}"
    return key


def section_settings(source: SourceFile) -> Settings:
    """The keys of an accelerate config's FSDP sections, under the names of their flags."""
    settings = Settings()
    for section in SECTIONS:
        for key, value in source.section(section).items():
            if value is not None:
                settings[flag_name(section, str(key))] = source.setting((section, key), value)
    return settings


def strategy_of(at: Setting) -> str | None:
    """The sharding strategy that a setting gives by name or number, or None if it gives none."""
    if at.count and at.count <= len(STRATEGIES):
        return STRATEGIES[at.count - 1]
    name = (at.text or "").upper()
    return name if name in STRATEGIES else None


@dataclass(frozen=True)
class FSDP:
    """The FSDP settings among a launcher's flags, with accelerate's defaults."""

    flags: Settings

    @property
    def version(self) -> int | None:
        at = self.flags["fsdp_version"]
        return at.count if at else 1

    @property
    def sharding(self) -> Setting:
        """The setting that says how far the model is sharded. Each version prefers its own."""
        strategy = self.flags["fsdp_sharding_strategy"]
        reshard = self.flags["fsdp_reshard_after_forward"]
        if self.version == 2:
            return reshard or strategy
        return strategy or reshard

    @property
    def strategy(self) -> str:
        """One of STRATEGIES, under either version."""
        if self.sharding.switch is False:
            return "SHARD_GRAD_OP"
        return strategy_of(self.sharding) or "FULL_SHARD"

    @property
    def stage(self) -> int:
        """The ZeRO stage that shards as much."""
        return _ZERO_STAGES[self.strategy]

    @property
    def offload(self) -> Setting:
        return self.flags["fsdp_offload_params"]

    @property
    def uses_gloo(self) -> bool:
        """Whether accelerate starts gloo beside NCCL, as it does to offload or to save a full state dict."""
        state_dict_type = self.flags["fsdp_state_dict_type"].text or ""
        return bool(self.offload.switch) or state_dict_type.upper() == "FULL_STATE_DICT"

    def axis(self, name: str) -> Setting:
        """The setting for the size of one of AXES."""
        return self.flags[f"parallelism_config_{name}_size"]

    def size(self, name: str) -> int:
        """The size of one of AXES; 1 where it is unset or unknown."""
        return self.axis(name).count or 1
