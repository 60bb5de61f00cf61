"""`RankConfig`: what a rank needs to know about its job, beyond the trainer's flags and the engine's own config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt, ValidationError

from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import Layout
from mnlaunch.job.schema import Job, switch

RANK_FILE = "rank.json"
RANK_FLAG = "--rank_config="
WARNING_VARIABLE = "MNLAUNCH_WARNING_SECONDS"  # a scheduler does not tell a job when its signal is due

# The settings that an environment variable gives, under any launch, unless the job has set them.
VARIABLES = {
    "world_size": "MNLAUNCH_WORLD_SIZE",
    "sequence_parallel": "MNLAUNCH_SEQUENCE_PARALLEL",
    "mlp_tiles": "MNLAUNCH_MLP_TILES",
    "kernels": "MNLAUNCH_KERNELS",
    "balance": "MNLAUNCH_BALANCE",
    "once_a_step": "MNLAUNCH_ONCE_A_STEP",
    "saves": "MNLAUNCH_SAVES",
    "debug_layers": "MNLAUNCH_DEBUG_LAYERS",
    "seconds_to_stop": WARNING_VARIABLE,
}


class RankConfig(BaseModel):
    """The settings of one rank. mnlaunch writes them to rank.json, beside the accelerate config.

    Under a plain launch there is no such file, and `mnlaunch.training.process.rank_config` derives them.

    Attributes:
        engine: The engine that the Trainer must get. None for one process or plain DDP.
        tp: The size of the TP groups that the Trainer must get.
        cp: How many TP groups share the tokens of a micro-batch.
        world_size: How many ranks must join. None if only the launcher knows.
        procs_by_node: The ranks on each node, if the nodes are unequal.
        micro_batch: The rows of a micro-batch, if the job has decided them.
        accumulation: The micro-batches of a step, if the job has decided them.
        balance: The job's `batch.balance`.
        fills_memory: Whether the job leaves `batch.micro` unset, so that the device's memory bounds a micro-batch.
        once_a_step: Whether weights are gathered and gradients reduced once a step, where there is memory for that.
        sequence_parallel: Whether TP also splits the activations between its blocks.
        mlp_tiles: Into how many chunks of the sequence each MLP's work is cut.
        kernels: The job's `kernels`.
        saves: Whether checkpoints are written in the background.
        debug_layers: Whether every module's output is checked.
        seconds_to_stop: How long the scheduler waits after its signal, if that is known.
        resumes_changed_job: Whether to resume unasked from a checkpoint with other options. `mnlaunch run` has asked
            the user by then, and nothing has where the files are launched by hand.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    engine: Literal["deepspeed", "fsdp2"] | None = None
    tp: PositiveInt = 1
    cp: PositiveInt = 1
    world_size: PositiveInt | None = None
    procs_by_node: tuple[PositiveInt, ...] | None = None
    micro_batch: PositiveInt | None = None
    accumulation: PositiveInt | None = None
    balance: Annotated[Literal["auto", "off"], BeforeValidator(switch)] = "auto"
    fills_memory: bool = False
    once_a_step: Annotated[Literal["auto", "off"], BeforeValidator(switch)] = "auto"
    sequence_parallel: bool = False
    mlp_tiles: PositiveInt = 1
    kernels: Annotated[Literal["auto", "on", "off"], BeforeValidator(switch)] = "auto"
    saves: Annotated[Literal["auto", "background", "blocking"], BeforeValidator(switch)] = "auto"
    debug_layers: bool = False
    seconds_to_stop: int | None = None
    resumes_changed_job: bool = True

    @classmethod
    def of_job(cls, job: Job, layout: Layout) -> "RankConfig":
        config = cls(
            engine=job.parallel.engine,
            tp=layout.tp,
            cp=layout.cp,
            world_size=layout.world_size,
            micro_batch=layout.micro_batch,
            accumulation=layout.accumulation,
            balance=job.batch.balance,
            fills_memory=job.batch.given_micro is None,
            sequence_parallel=job.parallel.sequence_parallel,
            mlp_tiles=job.parallel.mlp_tiles,
            kernels=job.kernels,
        )
        if layout.has_unequal_nodes:
            return config.model_copy(update={"procs_by_node": layout.procs_by_node})
        return config

    @classmethod
    def read(cls, path: Path) -> "RankConfig":
        try:
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            message = f"Cannot read it: {error.strerror}."
            fix = "copy the generated files to this node, at the same path."
            raise Failure(Finding("path-missing", message, fix, file=str(path))) from None
        except ValidationError as error:
            problem = error.errors()[0]
            message = ": ".join([*map(str, problem["loc"]), problem["msg"]]) + "."
            fix = "write it again with `mnlaunch generate`."
            raise Failure(Finding("invalid-value", message, fix, file=str(path))) from None

    @property
    def resumes_by_default(self) -> bool:
        """Running a job again resumes it. A plain launch, which has no job to state its size, must ask to resume."""
        return self.world_size is not None

    def as_json(self) -> str:
        """The text of rank.json. Settings that a job has no key for are left to their variables."""
        return self.model_dump_json(indent=2, exclude_unset=True) + "\n"

    def with_variables(self, environ: Mapping[str, str]) -> "RankConfig":
        """This config, with `VARIABLES` filling in the settings that are still at their defaults."""
        settings: dict[str, Any] = self.model_dump(exclude_defaults=True)
        for name, variable in VARIABLES.items():
            if text := environ.get(variable, "").strip():
                settings.setdefault(name, text)
        try:
            return RankConfig.model_validate(settings)
        except ValidationError as error:
            problem = error.errors()[0]
            variable = VARIABLES[str(problem["loc"][0])]
            message = f"{variable} is {environ[variable]!r:.80}. {problem['msg']}."
            raise Failure(Finding("invalid-value", message, "correct it, or unset it.")) from None
