"""`LaunchSetup`: one way of starting training, and the sizes and settings that follow from its files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from mnlaunch.check.fsdp import FSDP, section_settings
from mnlaunch.check.hostfiles import Slots, included_gpus
from mnlaunch.check.launches import LaunchCommand
from mnlaunch.check.script import Script
from mnlaunch.check.shell_values import UNKNOWN, is_known
from mnlaunch.check.slurm_options import SrunStep, gpus_per_node
from mnlaunch.check.sources import Setting, Settings, SourceFile
from mnlaunch.job.document import KeyPath, dotted
from mnlaunch.validation.known_keys import known

# DeepSpeed's keys, as `LaunchSetup.ds` names them.
STAGE = "zero_optimization.stage"
GATHER = "zero_optimization.stage3_gather_16bit_weights_on_model_save"
TP = "tensor_parallel.autotp_size"
MICRO = "train_micro_batch_size_per_gpu"
ACCUMULATION = "gradient_accumulation_steps"
TOTAL = "train_batch_size"
OFFLOAD_OPTIMIZER = "zero_optimization.offload_optimizer.device"
OFFLOAD_PARAM = "zero_optimization.offload_param.device"

# accelerate's own DeepSpeed settings, and where each goes in the config that it builds.
INLINE = {
    "zero_stage": STAGE,
    "gradient_accumulation_steps": ACCUMULATION,
    "gradient_clipping": "gradient_clipping",
    "offload_optimizer_device": OFFLOAD_OPTIMIZER,
    "offload_param_device": OFFLOAD_PARAM,
    "offload_optimizer_nvme_path": "zero_optimization.offload_optimizer.nvme_path",
    "offload_param_nvme_path": "zero_optimization.offload_param.nvme_path",
    "zero3_save_16bit_model": GATHER,
}
DEEPSPEED_OPTIONS = ("deepspeed_config", "ds_config", "deepspeed")  # how training scripts take the config file

_OLD_OFFLOAD_SWITCHES = {
    "zero_optimization.cpu_offload": OFFLOAD_OPTIMIZER,
    "zero_optimization.cpu_offload_param": OFFLOAD_PARAM,
}
_TOPOLOGY = ("num_machines", "num_processes", "nproc_per_node", "machine_rank", "main_process_ip", "rdzv_backend")
_HALF_PRECISIONS = ("bf16", "fp16")


class PrecisionChoice(NamedTuple):
    """A precision, "bf16" or "fp16", and the setting that turns it on."""

    name: str
    at: Setting


@dataclass(eq=False)
class LaunchSetup:
    """A launch command with its accelerate config and DeepSpeed config, or any part of that.

    A derived number is None where the files do not tell it.

    Attributes:
        script: The shell script that holds the launch command.
        recipe: A YAML file of the training script's options.
        rank_config: The rank.json that the launch gives to mnlaunch's ranks.
        entry_text: The training script's source, if it was found.
        unread: The kinds of config that the launch names, and that were not found.
        hostfile: The hosts in DeepSpeed's hostfile, if it was found.
        guessed: Whether the DeepSpeed config is here only because it was given beside the other files.
    """

    script: Script | None = None
    launch: LaunchCommand | None = None
    accelerate: SourceFile | None = None
    deepspeed: SourceFile | None = None
    recipe: SourceFile | None = None
    rank_config: SourceFile | None = None
    entry_text: str | None = None
    unread: set[str] = field(default_factory=set)
    hostfile: Slots = field(default_factory=dict)
    guessed: bool = False

    # The settings, by who reads them.

    @cached_property
    def flags(self) -> Settings:
        """The launcher's settings under accelerate's names: its flags over its config file."""
        flags = Settings()
        if self.accelerate:
            flags.update(_config_flags(self.accelerate))
        if self.launch:
            self._mark_unknown_flags(flags, self.launch)
            flags.update(self.launch.flags)
        return flags

    def _mark_unknown_flags(self, flags: Settings, launch: LaunchCommand) -> None:
        """Mark as unknown, and so not as missing, whatever may be set where `check` cannot see."""
        if launch.opaque or "accelerate" in self.unread:
            for key in (*_TOPOLOGY, "deepspeed_multinode_launcher"):
                flags[key] = Setting(key, UNKNOWN, launch.at.file, launch.at.line)
            if not launch.opaque:  # only the config file is hidden
                del flags["rdzv_backend"]
                if is_known(str(launch.flags["config_file"].value)):  # else each node may get a config of its own
                    del flags["machine_rank"]
        if self.script and launch.tool == "torchrun":
            for export in self.script.exports:
                if export.name.startswith("PET_"):  # whatever sets one of torchrun's variables may set the others
                    flags.update(dict.fromkeys(_TOPOLOGY, Setting(export.name, UNKNOWN, export.file, export.line)))

    @cached_property
    def options(self) -> Settings:
        """The training script's options: its flags over its YAML file."""
        options = Settings()
        if self.recipe:
            for key, value in self.recipe.data.items():
                options[key] = self.recipe.setting((key,), value)
        if self.launch:
            options.update(self.launch.options)
        return options

    @cached_property
    def ds(self) -> Settings:
        """DeepSpeed's settings by dotted name. accelerate's own replace a config file, or fill in its "auto"."""
        ds = Settings()
        if self.deepspeed:
            for path, value in flat_settings(self.deepspeed.data):
                name = _current_name(path)
                if name in _OLD_OFFLOAD_SWITCHES:
                    name = _OLD_OFFLOAD_SWITCHES[name]
                    value = "cpu" if value else "none"
                ds[name] = self.deepspeed.setting(path, value)
        if self.uses_deepspeed and "deepspeed" not in self.unread:
            for flag, name in INLINE.items():
                if self.flags[flag] and (ds[name].value == "auto" or not self.deepspeed):
                    ds[name] = self.flags[flag]
        return ds

    @property
    def directives(self) -> Settings:
        """The script's #SBATCH options."""
        return self.script.directives if self.script else Settings()

    def exported(self, name: str) -> Setting:
        """An environment variable that the launcher certainly inherits; not one that is set in a branch."""
        if not (self.launch and self.script) or name in self.launch.conditional:
            return Setting()
        return self.launch.environment[name]

    # What is started, and how.

    @property
    def tool(self) -> str:
        """The launcher, as in `LaunchCommand.tool`. It is empty for a DeepSpeed config alone."""
        if self.launch:
            return self.launch.tool
        return "accelerate" if self.accelerate else ""

    @property
    def entry(self) -> str:
        """The training script or module. It is empty if there is no launch command."""
        return self.launch.entry if self.launch else ""

    @property
    def step(self) -> SrunStep | None:
        """The srun that starts the launcher."""
        return self.launch.step if self.launch else None

    @property
    def uses_deepspeed(self) -> bool:
        """Whether accelerate's launcher is in DeepSpeed mode."""
        if self.flags["use_deepspeed"]:
            return True
        if self.flags["multi_gpu"] or self.flags["use_fsdp"]:
            return False
        mode = self.flags["distributed_type"].text
        if mode not in known("accelerate")["distributed_types"]:  # that has its own finding, so go by the section
            return bool(self.flags["deepspeed_config"].value)
        return mode == "DEEPSPEED"

    @property
    def fsdp(self) -> FSDP | None:
        """The FSDP settings, if accelerate's launcher is in FSDP mode."""
        is_overridden = self.flags["multi_gpu"] or self.flags["use_deepspeed"]
        by_config = self.flags["distributed_type"].text == "FSDP" and not is_overridden
        if self.flags["use_fsdp"] or by_config:
            return FSDP(self.flags)
        return None

    @property
    def starts_nodes_itself(self) -> bool:
        """Whether the launcher is one of DeepSpeed's, which run once and reach the other nodes through a hostfile."""
        if self.tool == "deepspeed":
            return not self.flags["no_ssh"]
        if not self.uses_deepspeed or not self.flags["deepspeed_hostfile"]:
            return False
        return self.flags["deepspeed_multinode_launcher"].value not in ("standard", "nossh")

    @property
    def shares_one_host(self) -> bool:
        """Whether several launchers, each a "machine", all run on one host."""
        if not (self.launch and self.script):
            return False
        if self.step:
            return self.step.nodes == 1 and (self.step.tasks_per_node or 0) > 1
        ranks = {launch.flags["machine_rank"].count or 0 for launch in self.script.launches if not launch.step}
        return len(ranks) > 1 and len(ranks) == self.machines

    @property
    def runs_mnlaunch(self) -> bool:
        """Whether the training code is mnlaunch's, as in sft/sft.py and `-m mnlaunch.training.rank`."""
        if self.entry_text is not None:
            return bool(re.search(r"^[ \t]*(from|import) mnlaunch\b", self.entry_text, re.M))
        return self.entry.split(".")[0] == "mnlaunch" or f"/{self.entry}".endswith("/sft/sft.py")

    @property
    def deepspeed_reader(self) -> Literal["json", "hjson"] | None:
        """The parser that gets the DeepSpeed file: "json" through accelerate or transformers, else DeepSpeed's own."""
        code = self.entry_text or ""
        if self.guessed or not self.tool:
            return None
        if self.uses_deepspeed or "HfArgumentParser" in code:
            return "json"
        if re.search(r"\bjson\.load", code):  # the script may or may not read this file itself
            return None
        if self.options["deepspeed_config"] or "deepspeed.initialize" in code:
            return "hjson"
        if isinstance(self.options["deepspeed"].value, str):
            return "json"
        return None

    # Machines, GPUs and processes.

    @property
    def machines(self) -> int | None:
        """The number of machines that the launcher expects."""
        if self.flags["num_machines"]:
            return self.flags["num_machines"].count or None
        if self.tool == "python":
            return self.step.nodes if self.step else None
        if self.tool == "deepspeed":
            return self._deepspeed_machines()
        if self.accelerate or self.tool == "torchrun":
            return 1
        return None

    def _deepspeed_machines(self) -> int | None:
        if self.flags["exclude"]:
            return None
        if self.hosts:
            return len(self.hosts)
        if self.flags["include"] or self.flags["deepspeed_hostfile"] or self.step:
            return None
        return 1

    @property
    def hosts(self) -> Slots:
        """The hosts that DeepSpeed's launcher will use, as far as the files tell."""
        if not self.flags["include"]:
            return self.hostfile
        included = included_gpus(self.flags["include"].text or "")
        return {host: len(ids) or self.hostfile.get(host) for host, ids in included.items()}

    @property
    def visible_gpus(self) -> Setting:
        """The setting that limits the launcher's GPUs, if it is a plain list of numbers."""
        flags = self.flags
        chooses_gpus = flags["include"] or flags["nproc_per_node"] or flags["deepspeed_hostfile"]
        if flags["gpu_ids"].value not in (None, "all"):
            at = flags["gpu_ids"]
        elif self.tool == "deepspeed" and chooses_gpus:  # it then sets CUDA_VISIBLE_DEVICES itself
            return Setting()
        else:
            at = self.exported("CUDA_VISIBLE_DEVICES")
        return at if re.fullmatch(r"\d+(, *\d+)*", at.text or "") else Setting()

    @property
    def gpus(self) -> int | None:
        """The number of GPUs that the launcher has on each node."""
        ids = self.visible_gpus.text
        if ids:
            return len(ids.split(","))
        return gpus_per_node(self.directives)

    @property
    def per_node(self) -> int | None:
        """The number of training processes on each node."""
        if self.tool == "accelerate":
            processes = self.flags["num_processes"].count
            if not processes or not self.machines:
                return None
            return (processes // self.machines) or None
        if self.tool == "python":
            return self.step.tasks_per_node if self.step else None

        at = self.flags["nproc_per_node"]
        if not at and self.tool == "deepspeed":
            return self._deepspeed_slots()
        if not at and self.tool == "torchrun":
            return 1
        if at.value in ("gpu", "auto"):
            return self.gpus
        return at.count

    def _deepspeed_slots(self) -> int | None:
        """The processes that `deepspeed` starts on a node without --num_gpus, if all nodes have the same number."""
        if self.flags["exclude"]:
            return None
        if not self.hosts:
            return None if self.flags["include"] else self.gpus
        counts = set(self.hosts.values())
        return counts.pop() if len(counts) == 1 else None

    @property
    def world(self) -> int | None:
        """The number of training processes on all nodes."""
        if self.machines and self.per_node:
            return self.machines * self.per_node
        return self.flags["num_processes"].count or None

    # How it trains.

    @property
    def stage(self) -> int | None:
        """The ZeRO stage."""
        at = self.ds[STAGE]
        if self.deepspeed and not at:
            return 0  # DeepSpeed's default
        if at.value in (None, "auto") and self.uses_deepspeed and not self.unread:
            return 2  # accelerate's default
        return at.count

    @property
    def tp(self) -> int:
        """The TP size; 1 where it is unset or unknown."""
        if self.fsdp:
            return self.fsdp.size("tp")
        return self.ds[TP].count or 1

    @property
    def micro(self) -> Setting:
        """The setting that decides the micro-batch size."""
        older = self.options["per_gpu_train_batch_size"]  # which came first, where a release had both
        return _first_with_count(self.ds[MICRO], older, self.options["per_device_train_batch_size"])

    @property
    def accumulation(self) -> Setting:
        """The setting that decides the gradient accumulation steps."""
        return _first_with_count(self.ds[ACCUMULATION], self.options[ACCUMULATION])

    @property
    def precisions(self) -> list[PrecisionChoice]:
        """Each precision that something turns on, the deciding one first: DeepSpeed's, the Trainer's, accelerate's."""
        switches = [PrecisionChoice(name, self.ds[f"{name}.enabled"]) for name in _HALF_PRECISIONS]
        switches += [PrecisionChoice(name, self.options[name]) for name in _HALF_PRECISIONS]
        choices = [choice for choice in switches if choice.at.switch]
        mixed = self.flags["mixed_precision"]
        mixed_name = (mixed.text or "").lower()
        if mixed_name in _HALF_PRECISIONS:
            choices.append(PrecisionChoice(mixed_name, mixed))
        return choices


def _config_flags(config: SourceFile) -> Settings:
    """An accelerate config's keys, those of its sections included, under the names of their flags."""
    flags = Settings()
    for key, value in config.data.items():
        if value is not None and key != "rdzv_backend":  # accelerate takes that from the command line only
            flags[key] = config.setting((key,), value)
    for key, value in config.section("deepspeed_config").items():
        if value is not None:
            flags[key] = config.setting(("deepspeed_config", key), value)
    flags.update(section_settings(config))
    return flags


def flat_settings(data: dict[str, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each value of a nested config, with its path. A list or an empty mapping is one value."""
    for key, value in data.items():
        if isinstance(value, dict) and value:
            yield from flat_settings(value, (*path, key))
        else:
            yield (*path, key), value


def _current_name(path: KeyPath) -> str:
    """The dotted name of a DeepSpeed key, with each alias replaced by the name that DeepSpeed uses today."""
    entry = known("deepspeed")
    names = []
    for key in path:
        entry = entry.get("keys", {}).get(key, {})
        names.append(entry.get("alias_of", key))
    return dotted(tuple(names)).replace("_gather_fp16_weights", "_gather_16bit_weights")


def _first_with_count(*settings: Setting) -> Setting:
    for setting in settings:
        if setting.count:
            return setting
    return Setting()
