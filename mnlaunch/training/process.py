"""What this process knows before it has a Trainer: its job's config, its script, and its link to supervision.

A Trainer is often made by code that mnlaunch does not control, such as a user's script, so these cannot be passed to it
as arguments. The entry points put them in `this_rank`, and the Trainer reads them once, as it builds its `RankContext`.
This module imports no training library.
"""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mnlaunch.cluster.compile_caches import compile_cache_environment
from mnlaunch.cluster.gloo import gloo_environment
from mnlaunch.configs.rank import RankConfig
from mnlaunch.supervision.rank.heartbeat import Heartbeat
from mnlaunch.training.launch import EngineSettings

if TYPE_CHECKING:
    from mnlaunch.planning.room import Room
    from mnlaunch.training.mesh import Mesh


@dataclass
class RankProcess:
    """The state of one rank's process.

    Attributes:
        job_config: The content of rank.json. None under a plain launch.
        script: The path of the user's script, if this rank runs one.
        heartbeat: The connection to the node's agent, under `mnlaunch run`.
        flag_settings: The fields of `RankConfig` that `parse_options` found among the flags.
        input_options: The options that name the model and the data, once `parse_options` has read them.
        planned_room: Under `plan --measure`, the room on the cluster's devices, which may differ from this one.
        mesh: The latest Trainer's, for the libraries' functions that are given no Trainer.
        trainings: How many trainings the script has begun in each output_dir.
        is_measured: Whether it runs alone, on placeholders for the model and the data, as for `plan --measure`.
        has_stepped: Whether any training of the script has run a step.
    """

    job_config: RankConfig | None = None
    script: str | None = None
    heartbeat: Heartbeat | None = None
    flag_settings: Mapping[str, Any] = field(default_factory=dict)
    input_options: Mapping[str, Any] = field(default_factory=dict)
    planned_room: "Room | None" = None
    mesh: "Mesh | None" = None
    is_measured: bool = False
    trainings: Counter[Path] = field(default_factory=Counter)
    has_stepped: bool = False


this_rank = RankProcess()


def rank_config(engine: EngineSettings) -> RankConfig:
    """This rank's settings: the job's, then environment variables for what it leaves open, and flags above both.

    Args:
        engine: What the Trainer's arguments ask for. Under a plain launch it takes the place of the job.
    """
    config = this_rank.job_config
    if config is None:
        if this_rank.script:  # the script's arguments must agree with what `accelerate launch` was given
            engine = EngineSettings.of_launch()
        config = RankConfig(
            engine=engine.name, tp=engine.tp, micro_batch=engine.micro_batch, accumulation=engine.accumulation
        )
    return config.with_variables(os.environ).model_copy(update=this_rank.flag_settings)


def set_up_environment() -> None:
    """Sets the variables that torch reads when it first compiles, and when it makes a gloo group."""
    os.environ.update(compile_cache_environment(os.environ))
    os.environ.update(gloo_environment(os.environ))
