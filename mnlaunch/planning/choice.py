"""`Choice`: the settings that `plan` chooses between, and how they are put into a job."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from mnlaunch.job.engines import ENGINE_NAMES
from mnlaunch.job.layout import Layout
from mnlaunch.job.schema import Job
from mnlaunch.planning.setup import TrainingSetup, checkpointing_key
from mnlaunch.validation.long_sequences import (
    EVERY,
    OFFLOAD,
    checkpoint_interval,
    checkpointing_options,
    checkpointing_options_key,
    offloads_activations,
)

Values = dict[tuple[str, ...], Any]  # a number, a switch, a word or None, by its path in the job


@dataclass(frozen=True)
class Choice:
    """The settings that `plan` chooses for a job. Each field is the job key or the option of that name.

    `micro` is None where the job leaves it to the device's memory. `offloads_activations` is checkpointing's `offload`.
    """

    tp: int
    zero_stage: int
    micro: int | None
    offload: str
    activation_checkpointing: bool
    sequence_parallel: bool
    engine: str = "deepspeed"
    shard_nodes: int | None = None  # None: all nodes
    every_n_layers: int = 1
    mlp_tiles: int = 1
    cp: int = 1
    offloads_activations: bool = False

    @classmethod
    def of(cls, setup: TrainingSetup) -> "Choice":
        """The settings that the job has."""
        parallel = setup.job.parallel
        return cls(
            tp=parallel.tp,
            zero_stage=parallel.zero_stage,
            micro=None if setup.fills_memory else setup.job.batch.micro,
            offload=parallel.offload,
            activation_checkpointing=setup.checkpointing,
            sequence_parallel=parallel.sequence_parallel,
            engine=parallel.engine,
            shard_nodes=None if parallel.shard_nodes == setup.layout.nodes else parallel.shard_nodes,
            every_n_layers=setup.checkpoint_interval,
            mlp_tiles=parallel.mlp_tiles,
            cp=parallel.cp,
            offloads_activations=setup.offloads_activations,
        )

    @property
    def recomputation(self) -> tuple[bool, int, int, int, bool]:
        """The settings that save a token's memory, most of them by computing again."""
        return self.activation_checkpointing, self.every_n_layers, self.mlp_tiles, self.cp, self.offloads_activations

    def keys(self, job: Job) -> Values:
        """The job keys that say this. The rarer ones are left out where the job has them so already."""
        values: Values = {}
        for name in ("engine", "shard_nodes", "cp"):
            if getattr(self, name) != getattr(job.parallel, name):
                values["parallel", name] = getattr(self, name)
        for name in ("tp", "zero_stage", "sequence_parallel", "offload"):
            values["parallel", name] = getattr(self, name)
        if self.micro:
            values["batch", "micro"] = self.micro
        values["train", checkpointing_key(job)] = self.activation_checkpointing
        if self.mlp_tiles != job.parallel.mlp_tiles:
            values["parallel", "mlp_tiles"] = self.mlp_tiles
        if self.activation_checkpointing and self.every_n_layers != checkpoint_interval(job):
            values["train", checkpointing_options_key(job), EVERY] = self.every_n_layers
        if self.offloads_activations and not offloads_activations(job):
            values["train", checkpointing_options_key(job), OFFLOAD] = True
        return values

    def __str__(self) -> str:
        words = []
        if self.engine != "deepspeed":
            words.append(ENGINE_NAMES[self.engine])
        words.append(f"tp {self.tp}")
        if self.cp > 1:
            words.append(f"cp {self.cp}")
        words.append(f"ZeRO-{self.zero_stage}")
        if self.micro:
            words.append(f"micro batch {self.micro}")
        if self.shard_nodes:
            words.append(f"shard_nodes {self.shard_nodes}")
        if self.offload != "none":
            words.append(f"offload {self.offload}")
        if self.activation_checkpointing and self.every_n_layers > 1:
            words.append(f"activation checkpointing every {self.every_n_layers} layers")
        elif self.activation_checkpointing:
            words.append("activation checkpointing")
        if self.offloads_activations:
            words.append("activations in host memory")
        if self.mlp_tiles > 1:
            words.append(f"{self.mlp_tiles} MLP tiles")
        if self.sequence_parallel:
            words.append("sequence parallelism")
        return ", ".join(words)


def put(values: Values, sections: dict[str, Any], job: Job) -> None:
    """Sets the values in a job's sections, given as plain data. Checkpointing options join those that `job` has."""
    checkpointing = checkpointing_options(job)
    for (section, key, *inner), value in values.items():
        if inner:
            value = checkpointing = {**checkpointing, inner[0]: value}
        sections[section][key] = value


def with_choice(setup: TrainingSetup, choice: Choice, layout: Layout) -> TrainingSetup:
    """The setup with the choice written into its job, and with the layout that follows from it."""
    job = setup.job
    sections: dict[str, dict[str, Any]] = {"parallel": {}, "batch": {}, "train": dict(job.train)}
    put(choice.keys(job), sections, job)
    update = {
        "parallel": job.parallel.model_copy(update=sections["parallel"]),
        "batch": job.batch.model_copy(update={"given_micro": choice.micro}),
        "train": sections["train"],
    }
    return replace(setup, job=job.model_copy(update=update), layout=layout)


def with_micro(setup: TrainingSetup, micro: Literal[1] | None) -> TrainingSetup:
    """The setup with `batch.micro` unset, or set so that the search varies it."""
    layout = setup.layout
    single_rows = replace(layout, micro_batch=1, accumulation=layout.accumulation * layout.micro_batch)
    batch = setup.job.batch.model_copy(update={"given_micro": micro})
    return replace(setup, job=setup.job.model_copy(update={"batch": batch}), layout=single_rows)
