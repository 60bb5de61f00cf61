"""Runs each MLP on one stretch of the sequence at a time, and recomputes that stretch in the backward pass.

An MLP's inner activations are a layer's largest. Tiled, only one stretch's are ever held.
"""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from mnlaunch.families.catalog import FAMILIES
from mnlaunch.findings import Failure
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.model.tensor_parallel.splits import Split
from mnlaunch.validation.long_sequences import tiling_refusal

Call = Callable[[Tensor], Tensor]


def tile_mlps(model: nn.Module, tiles: int) -> None:
    if tiles == 1:
        return
    base = unwrapped(model)
    is_known = isinstance(base, PreTrainedModel)
    model_type = base.config.model_type if is_known else type(base).__name__
    text_type = base.config.get_text_config().model_type if is_known else model_type
    if refusal := tiling_refusal(model_type, text_type):
        raise Failure(refusal)
    _attention, mlp, *_ = FAMILIES[text_type].regions
    language_model = base if text_type == model_type else base.get_decoder()
    for path, module in language_model.named_modules():
        if fnmatchcase(path, mlp.module):
            if not hasattr(module, "mlp_tiles"):  # a script may give one model to two trainers
                module.__class__ = _tiled_class(type(module))
            module.mlp_tiles = tiles


def _tiled_class(stock: type[nn.Module]) -> type[nn.Module]:
    """The whole call is tiled, hooks included, so this composes with whatever wraps or swaps `forward`."""

    def call(mlp: nn.Module, hidden: Tensor) -> Tensor:
        return _run_tiles(mlp, partial(stock.__call__, mlp), hidden)

    return type(stock.__name__, (stock,), {"__call__": call})


def _run_tiles(mlp: nn.Module, call: Call, hidden: Tensor) -> Tensor:
    """Every rank runs the same number of tiles, however short its rows are: each tile has collectives."""
    sequence: Split | None = mlp.tp_parallelizer.sequence if hasattr(mlp, "tp_parallelizer") else None
    length = hidden.shape[1]
    longest = max(sequence.sizes) if sequence else length
    width = -(-longest // mlp.mlp_tiles)
    if sequence:
        call = partial(_with_sequence, mlp, Split(1, (width,) * len(sequence.sizes)), call)
    run_tile = partial(_run_padded, call, width)
    if torch.is_grad_enabled():
        # Not reentrant: autograd then adds up the tiles' gradients, and the engine's hooks fire once for a weight.
        run_tile = partial(checkpoint, run_tile, use_reentrant=False)
    sizes = [min(width, max(0, length - index * width)) for index in range(mlp.mlp_tiles)]
    return torch.cat([run_tile(tile) for tile in hidden.split(sizes, dim=1)], dim=1)


def _run_padded(call: Call, width: int, tile: Tensor) -> Tensor:
    length = tile.shape[1]
    if length == width:
        return call(tile.contiguous())
    padded = nn.functional.pad(tile, (0, 0, 0, width - length))
    return call(padded)[:, :length]


def _with_sequence(mlp: nn.Module, sequence: Split, call: Call, tile: Tensor) -> Tensor:
    """Under sequence parallelism the ranks' tiles are gathered, in place of their whole shards."""
    parallelizer = mlp.tp_parallelizer
    whole, parallelizer.sequence = parallelizer.sequence, sequence
    try:
        return call(tile)
    finally:
        parallelizer.sequence = whole
