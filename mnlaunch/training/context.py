"""`RankContext`: the config, the mesh and the engine that a Trainer builds once and passes down."""

from dataclasses import dataclass

from transformers import TrainingArguments

from mnlaunch.configs.rank import RANK_FILE, RankConfig
from mnlaunch.findings import Failure, Finding
from mnlaunch.training import option_checks, script_checks, workers
from mnlaunch.training.engines import make_engine
from mnlaunch.training.engines.base import Engine
from mnlaunch.training.launch import EngineSettings, launched_layout
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.process import rank_config, this_rank


@dataclass(frozen=True)
class RankContext:
    """Where and how this rank trains.

    Attributes:
        config: The job's settings.
        mesh: This rank's place on each parallel axis.
        engine: What shards the model and steps the optimizer.
    """

    config: RankConfig
    mesh: Mesh
    engine: Engine

    @classmethod
    def create(cls, args: TrainingArguments) -> "RankContext":
        """Builds the context of a Trainer with these arguments. All ranks must call it: it makes process groups."""
        settings = EngineSettings.of_arguments(args)
        config = rank_config(settings)
        if this_rank.script:
            script_checks.check_arguments(config, settings, args)
        else:
            _check_generated_files_agree(config, settings)
        if settings.name:
            option_checks.check_arguments(args)
        layout = launched_layout(args, settings, config)
        engine = make_engine(settings, layout, args)
        if settings.name:
            engine.check_optimizer(engine.optimizer_name)
        this_rank.mesh = engine.mesh
        workers.count_in_accelerate()
        return cls(config, engine.mesh, engine)


def _check_generated_files_agree(config: RankConfig, settings: EngineSettings) -> None:
    """Someone may have edited one of them. With another tp, the same flags would give another global batch."""
    if (config.engine, config.tp) == (settings.name, settings.tp):
        return
    message = (
        f"{RANK_FILE} asks for {config.engine} at tp {config.tp}, "
        f"but the launch gives {settings.name or 'no engine'} at tp {settings.tp}."
    )
    fix = f"change the job and run `mnlaunch generate` again, or make the same change in {RANK_FILE}."
    raise Failure(Finding("contradiction", message, fix))
