"""`prepare_model`: the steps that turn a loaded model into this rank's part of it."""

from functools import partial

from torch import nn
from transformers import TrainingArguments

from mnlaunch.compat.transformers.experts import align_grouped_products
from mnlaunch.findings import Failure
from mnlaunch.planning.room import Room
from mnlaunch.training.context import RankContext
from mnlaunch.training.engines.base import ShardingEngine
from mnlaunch.training.images.tower import average_gradients_over_tp
from mnlaunch.training.model.full_model import FullModel
from mnlaunch.training.model.kernels.setup import use_kernels
from mnlaunch.training.model.tensor_parallel.parallelize import keep_from_autotp, parallelize
from mnlaunch.training.model.tensor_parallel.plan import plan_split, unwrapped
from mnlaunch.training.model.tiled_mlp import tile_mlps
from mnlaunch.training.process import this_rank
from mnlaunch.training.script_model.holding import hold_frozen


def prepare_model(
    model: nn.Module,
    context: RankContext,
    args: TrainingArguments,
    room: Room,
    frozen: bool = False,
    splits_head: bool = True,
    balances: bool = False,
) -> nn.Module:
    """Splits a model for TP, gives it its kernels, and hands it to the engine. All ranks must call it.

    Args:
        model: It has any adapter already. It is changed in place.
        context: This rank's.
        args: The trainer's, for the precision and the options that choose kernels.
        room: What the engine may keep on the device.
        frozen: Whether it is a second model that only runs forward, such as DPO's reference.
        splits_head: Whether TP splits the embeddings and the head too.
        balances: Whether the trainer may give it rows that lie end to end.

    Returns:
        The module to call for a forward pass. An engine may wrap a frozen model.
    """
    engine = context.engine
    prepare = partial(_prepare, model, context, args, room, frozen, splits_head, balances)
    if frozen and this_rank.script and isinstance(engine, ShardingEngine):
        return hold_frozen(model, engine, args, prepare)  # for the trained model, `ModelKeeper` does the same
    return prepare()


def _prepare(
    model: nn.Module,
    context: RankContext,
    args: TrainingArguments,
    room: Room,
    frozen: bool,
    splits_head: bool,
    balances: bool,
) -> nn.Module:
    config, mesh, engine = context.config, context.mesh, context.engine
    align_grouped_products()
    if frozen:
        model.requires_grad_(False).eval()
    if mesh.tp.size > 1 and frozen and not _can_split(model, context):
        keep_from_autotp(model)  # a teacher or a reward model of any family runs on each TP rank in full
    elif mesh.tp.size > 1:
        parallelize(model, mesh, config.sequence_parallel, splits_head)
        average_gradients_over_tp(unwrapped(model), mesh)
    use_kernels(model, args, mesh, config, balances)
    if frozen:
        assert isinstance(engine, ShardingEngine), "otherwise TRL prepares its second models itself"
        return engine.shard_frozen(model, room)

    tile_mlps(model, config.mlp_tiles)
    if isinstance(engine, ShardingEngine) and engine.shards_weights:
        FullModel(engine, args).attach(model)
    engine.shard(model, room)
    return model


def _can_split(model: nn.Module, context: RankContext) -> bool:
    try:
        plan_split(model, context.mesh.layout, context.config.sequence_parallel)
    except Failure:
        return False
    return True
