"""Runs each MLP on one tile of the sequence at a time, and recomputes that tile in the backward pass.

An MLP's inner activations are a layer's largest. Tiled, only one tile's are ever held.
"""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from mnlaunch.families.catalog import family_named
from mnlaunch.findings import Failure
from mnlaunch.training.model.tensor_parallel.marks import SequenceState, sequence_state
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.model.tensor_parallel.splits import Split
from mnlaunch.validation.long_sequences import tiling_refusal

Call = Callable[[Tensor], Tensor]


def tile_mlps(model: nn.Module, tiles: int) -> None:
    """Has each MLP of the language model run in this many tiles. Raises Failure if its family does not allow that."""
    if tiles == 1:
        return
    base = unwrapped(model)
    if isinstance(base, PreTrainedModel):
        model_type = base.config.model_type
        text_type = base.config.get_text_config().model_type
    else:
        model_type = text_type = type(base).__name__
    if refusal := tiling_refusal(model_type, text_type):
        raise Failure(refusal)
    _attention, mlp, *_ = family_named(text_type).tp_blocks
    language_model = base if text_type == model_type else base.get_decoder()
    for path, module in language_model.named_modules():
        if fnmatchcase(path, mlp.module):
            if not hasattr(module, "mlp_tiles"):  # a script may give one model to two trainers
                module.__class__ = _tiled_class(type(module))
            module.mlp_tiles = tiles


def _tiled_class(stock: type[nn.Module]) -> type[nn.Module]:
    """A subclass that tiles the entire call, hooks included, and so composes with whatever wraps or swaps `forward`."""

    def call(mlp: Any, hidden: Tensor) -> Tensor:
        return _run_tiles(partial(stock.__call__, mlp), hidden, mlp.mlp_tiles, sequence_state(mlp))

    return type(stock.__name__, (stock,), {"__call__": call})


def _run_tiles(call: Call, hidden: Tensor, tiles: int, state: SequenceState | None) -> Tensor:
    """Calls an MLP on each tile of `hidden`. `state` is the MLP's own under TP.

    Each tile has collectives, so every rank runs the same number of tiles of one width, however short its rows are.
    """
    length = hidden.shape[1]
    if state and state.sequence:
        shard_lengths = state.sequence.sizes
        width = -(-max(shard_lengths) // tiles)  # rounded up
        call = partial(_with_sequence, state, Split(1, (width,) * len(shard_lengths)), call)
    else:
        width = -(-length // tiles)
    run_tile = partial(_run_padded, call, width)
    if torch.is_grad_enabled():
        # Not reentrant: autograd then adds up the tiles' gradients, and the engine's hooks fire once for a weight.
        run_tile = partial(checkpoint, run_tile, use_reentrant=False)
    sizes = [min(width, max(0, length - index * width)) for index in range(tiles)]
    return torch.cat([run_tile(tile) for tile in hidden.split(sizes, dim=1)], dim=1)


def _run_padded(call: Call, width: int, tile: Tensor) -> Tensor:
    length = tile.shape[1]
    if length == width:
        return call(tile.contiguous())
    padded = nn.functional.pad(tile, (0, 0, 0, width - length))
    return call(padded)[:, :length]


def _with_sequence(state: SequenceState, tiles: Split, call: Call, tile: Tensor) -> Tensor:
    """Under sequence parallelism, has the MLP gather one tile from each rank, in place of their entire shards."""
    shards = state.sequence
    state.sequence = tiles
    try:
        return call(tile)
    finally:
        state.sequence = shards
