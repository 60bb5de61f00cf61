"""`prepare_model`: the steps that turn a loaded model into this rank's part of it."""

from torch import nn
from transformers import TrainingArguments

from mnlaunch.compat.transformers.experts import align_grouped_products
from mnlaunch.training.context import RankContext
from mnlaunch.training.engines.base import ShardingEngine
from mnlaunch.training.model.full_model import FullModel
from mnlaunch.training.model.kernels.setup import use_kernels
from mnlaunch.training.model.tensor_parallel.parallelize import parallelize
from mnlaunch.training.model.tiled_mlp import tile_mlps


def prepare_model(model: nn.Module, context: RankContext, args: TrainingArguments, frozen: bool = False) -> nn.Module:
    """Splits a model for TP, gives it its kernels, and hands it to the engine. All ranks must call it.

    Args:
        model: It has any adapter already. It is changed in place.
        context: This rank's.
        args: The trainer's, for the precision and the options that choose kernels.
        frozen: Whether it is a second model that only runs forward, such as DPO's reference.

    Returns:
        The module to call for a forward pass. An engine may wrap a frozen model.
    """
    config, mesh, engine = context.config, context.mesh, context.engine
    align_grouped_products()
    if frozen:
        model.requires_grad_(False).eval()
    if mesh.tp.size > 1:
        parallelize(model, mesh, config.sequence_parallel)
    use_kernels(model, args, mesh, config)
    if frozen:
        assert isinstance(engine, ShardingEngine), "otherwise TRL prepares its second models itself"
        return engine.shard_frozen(model)

    tile_mlps(model, config.mlp_tiles)
    if isinstance(engine, ShardingEngine) and (engine.places_weights or engine.zero_stage == 3):
        FullModel(engine, args).attach(model)
    engine.shard(model)
    return model
