"""One way of starting training: a launch command, an accelerate config and a DeepSpeed config, or any part of that."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from mnlaunch.check.fsdp import FSDP, section_settings
from mnlaunch.check.hostfiles import Slots, included
from mnlaunch.check.launches import Launch
from mnlaunch.check.script import Script
from mnlaunch.check.shell_values import UNKNOWN, is_known
from mnlaunch.check.slurm_options import gpus_per_node
from mnlaunch.check.sources import Setting, Settings, Source
from mnlaunch.job.document import KeyPath, dotted
from mnlaunch.validation.known_keys import known

STAGE = "zero_optimization.stage"
GATHER = "zero_optimization.stage3_gather_16bit_weights_on_model_save"
TP = "tensor_parallel.autotp_size"
MICRO, ACCUMULATION, TOTAL = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"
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
_OLD_OFFLOAD = {
    "zero_optimization.cpu_offload": OFFLOAD_OPTIMIZER,
    "zero_optimization.cpu_offload_param": OFFLOAD_PARAM,
}
DEEPSPEED_OPTIONS = ("deepspeed_config", "ds_config", "deepspeed")  # how training scripts take the config file
TOPOLOGY = ("num_machines", "num_processes", "nproc_per_node", "machine_rank", "main_process_ip", "rdzv_backend")


@dataclass(eq=False)
class LaunchSetup:
    script: Script | None = None
    launch: Launch | None = None
    accelerate: Source | None = None
    deepspeed: Source | None = None
    recipe: Source | None = None  # a YAML file of the training script's options
    entry_text: str | None = None  # the training script's source, where it was found
    unread: set[str] = field(default_factory=set)  # the kinds of file that it names, and that were not found
    hostfile: Slots = field(default_factory=dict)  # where it was found
    guessed: bool = False  # the two configs were given together, and neither names the other

    @cached_property
    def flags(self) -> Settings:
        """The launcher's settings under accelerate's names: flags over the config file."""
        flags = Settings()
        if self.accelerate:
            data, section = self.accelerate.data, self.accelerate.data.get("deepspeed_config")
            paths: dict[tuple[str, ...], object] = {(key,): value for key, value in data.items()}
            paths.pop(("rdzv_backend",), None)  # accelerate takes it from the command line only
            paths |= {("deepspeed_config", key): section[key] for key in section} if isinstance(section, dict) else {}
            flags |= {
                path[-1]: self.accelerate.setting(path, value) for path, value in paths.items() if value is not None
            }
            flags |= section_settings(self.accelerate)
        if self.launch:
            if self.launch.opaque or "accelerate" in self.unread:
                at = self.launch.at
                flags |= {
                    key: Setting(key, UNKNOWN, at.file, at.line) for key in (*TOPOLOGY, "deepspeed_multinode_launcher")
                }
                if not self.launch.opaque:
                    del flags["rdzv_backend"]
                    if is_known(str(self.launch.flags["config_file"].value)):  # else each node may get its own
                        del flags["machine_rank"]
            for export in self.script.exports if self.script and self.launch.tool == "torchrun" else ():
                if export.name.startswith("PET_"):
                    flags |= {key: Setting(export.name, UNKNOWN, export.file, export.line) for key in TOPOLOGY}
            flags |= self.launch.flags
        return flags

    @cached_property
    def options(self) -> Settings:
        """The training script's options."""
        recipe = self.recipe
        from_file = {key: recipe.setting((key,), value) for key, value in recipe.data.items()} if recipe else {}
        return Settings(from_file | (self.launch.options if self.launch else {}))

    @cached_property
    def ds(self) -> Settings:
        """DeepSpeed's settings by dotted name. accelerate's own stand in for a config file, or fill in its "auto"."""
        ds = Settings()
        for path, value in flat_settings(self.deepspeed.data) if self.deepspeed else ():
            assert self.deepspeed
            name = present_name(path)
            if name in _OLD_OFFLOAD:
                name, value = _OLD_OFFLOAD[name], "cpu" if value else "none"
            ds[name] = self.deepspeed.setting(path, value)
        if self.uses_deepspeed and "deepspeed" not in self.unread:
            for key, name in INLINE.items():
                if self.flags[key] and (ds[name].value == "auto" or not self.deepspeed):
                    ds[name] = self.flags[key]
        return ds

    @property
    def tool(self) -> str:
        return self.launch.tool if self.launch else "accelerate" if self.accelerate else ""

    @property
    def uses_deepspeed(self) -> bool:
        """Whether accelerate's launcher is in DeepSpeed mode."""
        other = self.flags["multi_gpu"] or self.flags["use_fsdp"]
        kind = self.flags["distributed_type"].text
        if kind not in known("accelerate")["distributed_types"] and self.flags["deepspeed_config"].value:
            kind = "DEEPSPEED"  # mistyped, which has its own finding
        return bool(self.flags["use_deepspeed"]) or (kind == "DEEPSPEED" and not other)

    @property
    def fsdp(self) -> FSDP | None:
        """Where accelerate's launcher is in FSDP mode."""
        other = self.flags["multi_gpu"] or self.flags["use_deepspeed"]
        is_chosen = self.flags["use_fsdp"] or (self.flags["distributed_type"].text == "FSDP" and not other)
        return FSDP(self.flags) if is_chosen else None

    @property
    def starts_nodes_itself(self) -> bool:
        """DeepSpeed's launchers run once, and reach the other nodes through a hostfile."""
        if self.tool == "deepspeed":
            return not self.flags["no_ssh"]
        launcher = self.flags["deepspeed_multinode_launcher"].value
        return self.uses_deepspeed and launcher not in ("standard", "nossh") and bool(self.flags["deepspeed_hostfile"])

    @property
    def stage(self) -> int | None:
        if self.ds[STAGE].value in (None, "auto") and self.uses_deepspeed and not self.unread:
            return 2 if self.ds[STAGE] or not self.deepspeed else 0  # accelerate's default, and DeepSpeed's
        return self.ds[STAGE].count if self.ds[STAGE] or not self.deepspeed else 0

    @property
    def tp(self) -> int:
        return self.fsdp.size("tp") if self.fsdp else self.ds[TP].count or 1

    @property
    def machines(self) -> int | None:
        if self.flags["num_machines"]:
            return self.flags["num_machines"].count or None
        if self.tool == "python":
            return self.launch.step.nodes if self.launch and self.launch.step else None
        if self.tool == "deepspeed":
            if self.flags["exclude"] or (self.flags["include"] and not self.hosts):
                return None
            alone = not (self.flags["deepspeed_hostfile"] or (self.launch and self.launch.step))
            return len(self.hosts) or (1 if alone else None)
        return 1 if self.accelerate or self.tool == "torchrun" else None

    @property
    def hosts(self) -> Slots:
        """Those that DeepSpeed's launcher will use, as far as the files tell."""
        if not self.flags["include"]:
            return self.hostfile
        named = included(self.flags["include"].text or "")
        return {host: len(ids) or self.hostfile.get(host) for host, ids in named.items()}

    @property
    def shares_one_host(self) -> bool:
        """Whether all the launchers run on one machine."""
        if not (self.launch and self.script):
            return False
        if self.launch.step:
            return self.launch.step.nodes == 1 and (self.launch.step.tasks_per_node or 0) > 1
        ranks = {other.flags["machine_rank"].count or 0 for other in self.script.launches if not other.step}
        return len(ranks) > 1 and len(ranks) == self.machines

    @property
    def visible_gpus(self) -> Setting:
        """The list that limits the launcher's GPUs, where it is a plain one."""
        exported = self.launch.environment["CUDA_VISIBLE_DEVICES"] if self.launch and self.script else Setting()
        if self.script and exported.name in self.script.conditional:
            exported = Setting()
        if self.tool == "deepspeed" and any(
            self.flags[key] for key in ("include", "nproc_per_node", "deepspeed_hostfile")
        ):
            exported = Setting()  # it sets the variable itself
        at = self.flags["gpu_ids"] if self.flags["gpu_ids"].value not in (None, "all") else exported
        return at if re.fullmatch(r"\d+(, *\d+)*", at.text or "") else Setting()

    @property
    def deepspeed_reader(self) -> Literal["json", "hjson"] | None:
        """The parser that gets the DeepSpeed file; None where that cannot be told."""
        code = self.entry_text or ""
        if self.guessed or not self.tool:
            return None
        if self.uses_deepspeed or "HfArgumentParser" in code:
            return "json"
        if re.search(r"\bjson\.load", code):
            return None
        by_flag = self.options["deepspeed_config"] or "deepspeed.initialize" in code
        return "hjson" if by_flag else "json" if isinstance(self.options["deepspeed"].value, str) else None

    @property
    def gpus(self) -> int | None:
        """On each node."""
        if ids := self.visible_gpus.text:
            return ids.count(",") + 1
        return gpus_per_node(self.script.directives) if self.script else None

    @property
    def per_node(self) -> int | None:
        if self.tool == "accelerate":
            processes, machines = self.flags["num_processes"].count, self.machines
            return processes // machines or None if processes and machines else None
        if self.tool == "python":
            return self.launch.step.tasks_per_node if self.launch and self.launch.step else None
        per_node = self.flags["nproc_per_node"]
        if not per_node and self.tool == "deepspeed":
            counts = set(self.hosts.values()) or {None if self.flags["include"] else self.gpus}
            return counts.pop() if len(counts) == 1 and not self.flags["exclude"] else None
        if not per_node and self.tool == "torchrun":
            return 1
        return self.gpus if per_node.value in ("gpu", "auto") else per_node.count

    @property
    def world(self) -> int | None:
        if self.machines and self.per_node:
            return self.machines * self.per_node
        return self.flags["num_processes"].count or None

    @property
    def micro(self) -> Setting:
        return _first_known(self.ds[MICRO], self.options["per_device_train_batch_size"])

    @property
    def accumulation(self) -> Setting:
        return _first_known(self.ds[ACCUMULATION], self.options[ACCUMULATION])

    @property
    def precisions(self) -> list[tuple[str, Setting]]:
        """Each precision that something turns on, the deciding one first."""
        switches = [(name, self.ds[f"{name}.enabled"]) for name in ("bf16", "fp16")]
        switches += [(name, self.options[name]) for name in ("bf16", "fp16")]
        mixed = self.flags["mixed_precision"]
        chosen = [(name, mixed) for name in ("bf16", "fp16") if name == (mixed.text or "").lower()]
        return [(name, at) for name, at in switches if at.switch] + chosen

    @property
    def runs_mnlaunch(self) -> bool:
        """Whether the training code is mnlaunch's, as in sft/sft.py and `-m mnlaunch.training.rank`."""
        entry = self.launch.entry if self.launch else ""
        if self.entry_text is not None:
            return bool(re.search(r"^[ \t]*(from|import) mnlaunch\b", self.entry_text, re.M))
        return entry.split(".")[0] == "mnlaunch" or f"/{entry}".endswith("/sft/sft.py")


def flat_settings(data: dict[str, Any], path: KeyPath = ()) -> list[tuple[KeyPath, Any]]:
    """A config's values with their paths. A list is one value."""
    return [
        pair
        for key, value in data.items()
        for pair in (
            flat_settings(value, (*path, key)) if isinstance(value, dict) and value else [((*path, key), value)]
        )
    ]


def present_name(path: KeyPath) -> str:
    """The dotted name, of a DeepSpeed key that has several."""
    entry, names = known("deepspeed"), []
    for key in path:
        entry = entry.get("keys", {}).get(key, {})
        names.append(entry.get("alias_of", key))
    return dotted(tuple(names)).replace("_gather_fp16_weights", "_gather_16bit_weights")


def _first_known(*settings: Setting) -> Setting:
    return next((setting for setting in settings if setting.count), Setting())
