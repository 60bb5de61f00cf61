"""Resumes DeepSpeed on another layout. Each rank reads its own slices out of the saved shards, and nothing is written.

The rank fills the buffers of its fresh optimizer's `state_dict`, which DeepSpeed then loads as if it had saved it.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor, nn

from mnlaunch.artifacts.manifest import Manifest
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.engines.deepspeed import saved_state
from mnlaunch.training.engines.deepspeed.saved_state import MASTER, MOMENTS, Fragments, SavedState
from mnlaunch.training.engines.deepspeed.zero import no_gather_in_flight
from mnlaunch.training.mesh import Mesh


def trained_parameters(engine: DeepSpeedEngine) -> list[nn.Parameter]:
    """The parameters that get gradients. At stage 0, they are in the order in which the optimizer numbers them."""
    if engine.zero_optimization():
        return [parameter for parameter in engine.module.parameters() if parameter.requires_grad]
    groups = getattr(engine.optimizer, "fp16_groups", None)
    if not groups:
        groups = [group["params"] for group in engine.optimizer.param_groups]
    return [parameter for group in groups for parameter in group]


@dataclass(frozen=True)
class _FreshState:
    """This rank's optimizer state on the present layout, to be filled in.

    Attributes:
        zero: ZeRO's state dict, which holds `adam`. Empty at stage 0.
        adam: The torch optimizer's state dict.
        masters: The fp32 weights of each group.
        fragments: Where each parameter lies in the groups' buffers.
        dp_rank: Which of those fragments are this rank's.
    """

    zero: dict[str, Any]
    adam: dict[str, Any]
    masters: list[Tensor]
    fragments: Fragments
    dp_rank: int


@torch.no_grad()
def load(engine: DeepSpeedEngine, mesh: Mesh, checkpoint: Path, manifest: Manifest) -> None:
    """Gives a started engine the weights, Adam's moments and the buffers of a checkpoint. All ranks must call it."""
    saved = SavedState(checkpoint, manifest)
    parameters = {engine.param_names[parameter]: parameter for parameter in trained_parameters(engine)}
    for name, parameter in parameters.items():
        if not saved.fits(name, saved_state.full_shape(parameter)):
            message = f"{name} has another shape in {checkpoint}."
            fix = "resume with the model and the adapter that wrote it."
            raise Failure(Finding("checkpoint-mismatch", message, fix))

    fresh = _fresh_state(engine, mesh, parameters)
    _fill(fresh, saved, parameters, mesh)
    _hand_to_engine(fresh, engine, mesh, parameters)

    module = saved.model_file(0)["module"]
    for name, buffer in engine.module.named_buffers():  # such as a batch norm's statistics
        if name in module and module[name].shape == buffer.shape:
            buffer.copy_(module[name])


def _fresh_state(engine: DeepSpeedEngine, mesh: Mesh, parameters: dict[str, nn.Parameter]) -> _FreshState:
    stage = engine.zero_optimization_stage()
    if stage == 3:
        zero = engine.optimizer.state_dict()
        sizes = []
        for group in engine.optimizer.fp16_groups:
            sizes.append({engine.param_names[parameter]: parameter.ds_numel for parameter in group})
        fragments = saved_state.zero3_fragments(sizes, mesh.shard.size)
        masters = zero[saved_state.ZERO3_MASTERS]
        return _FreshState(zero, zero[saved_state.ZERO3_ADAM], masters, fragments, mesh.shard.rank)

    masters = [master for group in engine.basic_optimizer.param_groups for master in group["params"]]
    if stage in (1, 2):
        zero = engine.optimizer.state_dict()
        places_by_rank = mesh.gather(saved_state.zero12_places(zero))
        fragments = saved_state.zero12_fragments(places_by_rank[mesh.tp.rank :: mesh.tp.size])
        return _FreshState(zero, zero[saved_state.ZERO12_ADAM], masters, fragments, mesh.shard.rank)

    # Stage 0 reads like ZeRO-3 on one rank, with a group for each parameter.
    fragments = saved_state.zero3_fragments([{name: each.numel()} for name, each in parameters.items()], 1)
    return _FreshState({}, engine.basic_optimizer.state_dict(), masters, fragments, dp_rank=0)


def _fill(fresh: _FreshState, saved: SavedState, parameters: dict[str, nn.Parameter], mesh: Mesh) -> None:
    fresh.adam["state"] = {}
    for group, master in enumerate(fresh.masters):
        moments = {key: torch.zeros_like(master) for key in MOMENTS}
        # An integer step suits DeepSpeed's optimizers, and torch's turn it into the tensor that they need.
        fresh.adam["state"][group] = {"step": 0, **moments}

    for name, parameter in parameters.items():
        for fragment in fresh.fragments[name]:
            state = fresh.adam["state"][fragment.group]
            state["step"] = max(state["step"], saved.steps(name))
            if fragment.dp_rank != fresh.dp_rank:
                continue
            buffers = {**state, MASTER: fresh.masters[fragment.group]}
            for key in (MASTER, *MOMENTS):
                target = buffers[key].view(-1).narrow(0, fragment.offset, fragment.length)
                target.copy_(saved.read(name, key, parameter, mesh.tp.rank, fragment))


def _hand_to_engine(
    fresh: _FreshState, engine: DeepSpeedEngine, mesh: Mesh, parameters: dict[str, nn.Parameter]
) -> None:
    """Loads the filled state, and brings the model's own weights in line with the fp32 ones."""
    stage = engine.zero_optimization_stage()
    if stage == 0:
        engine.basic_optimizer.load_state_dict(fresh.adam)
        for parameter, master in zip(parameters.values(), fresh.masters, strict=True):
            parameter.copy_(master)
        return
    with no_gather_in_flight(engine):
        # It takes every rank's state, and reads only this rank's.
        engine.optimizer.load_state_dict([fresh.zero] * mesh.shard.size, load_from_fp32_weights=True)
    if stage in (1, 2):
        engine.optimizer.update_lp_params()
