"""ZeRO-3 where there is room for a TP rank's weights: they are gathered once a step, and frozen ones only once."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mnlaunch.compat.deepspeed import stage3
from mnlaunch.compat.torch.distributed import all_gather_single
from mnlaunch.training.engines.layers import layers_of
from mnlaunch.training.mesh import Axis


class KeptWeights:
    """Gathers the weights that a forward pass finds missing, a bucket ahead of the layer that runs, and keeps them.

    The buckets and their order do not depend on which modules run, so ranks that take different paths through the
    model still meet in the same collectives. Between forward passes, no gather is in flight.

    Args:
        model: Its parameters are ZeRO-3's.
        axis: The ranks that hold their shards.
        bucket_size: The elements of one all-gather.
    """

    def __init__(self, model: nn.Module, axis: Axis, bucket_size: int) -> None:
        self._model = model
        self._axis = axis
        self._bucket_size = bucket_size
        self._layers = {layer: list(layer.parameters()) for layer in layers_of(model)}
        in_layers = dict.fromkeys(parameter for parameters in self._layers.values() for parameter in parameters)
        self._outside_layers = [parameter for parameter in model.parameters() if parameter not in in_layers]
        self._in_order = [*self._outside_layers, *in_layers]
        self._waiting: deque[list[nn.Parameter]] = deque()
        self._in_flight: _Gather | None = None

    def add_hooks(self) -> list[RemovableHandle]:
        """Makes each module wait for its weights. A script may call any of them, outside the model's own forward."""
        model = self._model
        handles = [
            model.register_forward_pre_hook(self._begin_forward, prepend=True),
            model.register_forward_hook(self._end_forward),
        ]
        for module in model.modules():
            parameters = self._layers.get(module) or list(module.parameters(recurse=False))
            if parameters and module is not model:
                handles.append(module.register_forward_pre_hook(partial(self._before_module, parameters), prepend=True))
        return handles

    def gather_all(self) -> None:
        """A collective, if any weight is missing."""
        self._begin()
        self._finish()

    def release(self, parameters: Iterable[nn.Parameter]) -> None:
        """Frees these gathered weights, since their shards are about to change."""
        self._finish()
        for parameter in parameters:
            stage3.drop_gathered(parameter)

    @torch.compiler.disable
    def _begin_forward(self, *_: object) -> None:
        self._begin()
        self._wait_for(self._outside_layers)

    @torch.compiler.disable
    def _end_forward(self, *_: object) -> None:
        self._finish()

    @torch.compiler.disable
    def _before_module(self, parameters: list[nn.Parameter], *_: object) -> None:
        if self._in_flight:
            self._wait_for(parameters)
        elif stage3.is_missing(parameters[0]):
            self.gather_all()

    def _begin(self) -> None:
        self._finish()  # after a forward pass that has raised
        missing = [parameter for parameter in self._in_order if stage3.is_missing(parameter)]
        self._waiting.extend(_buckets(missing, self._bucket_size))
        self._advance()

    def _wait_for(self, parameters: list[nn.Parameter]) -> None:
        for parameter in parameters:
            while self._in_flight and stage3.is_missing(parameter):
                self._advance()

    def _finish(self) -> None:
        while self._in_flight:
            self._advance()

    def _advance(self) -> None:
        """Starts the next bucket's gather, and then finishes the one before it."""
        earlier = self._in_flight
        self._in_flight = None
        # TRL runs a reward model under inference mode, whose tensors could not be trained with afterwards.
        with torch.inference_mode(False), torch.no_grad():
            if self._waiting:
                self._in_flight = _Gather(self._waiting.popleft(), self._axis)
            if earlier:
                earlier.finish()


def _buckets(parameters: list[Any], size: int) -> Iterator[list[nn.Parameter]]:
    """Runs of parameters with one dtype and at most `size` elements. A larger parameter is a bucket by itself."""
    filling: dict[torch.dtype, list[nn.Parameter]] = {}
    filled = 0
    for parameter in parameters:
        if filled + parameter.ds_numel > size:
            yield from filling.values()
            filling = {}
            filled = 0
        filling.setdefault(parameter.ds_tensor.dtype, []).append(parameter)
        filled += parameter.ds_numel
    yield from filling.values()


class _Gather:
    """One bucket's all-gather, which starts when it is made."""

    def __init__(self, parameters: list[Any], axis: Axis) -> None:
        self._parameters = parameters
        self._ranks = axis.size
        self._shards: list[Tensor] = [parameter.ds_tensor for parameter in parameters]
        if axis.size > 1:
            self._sent = torch.cat(self._shards)
            self._received = self._sent.new_empty(axis.size * len(self._sent))
            self._work = all_gather_single(self._received, self._sent, group=axis.group, async_op=True)

    def finish(self) -> None:
        """Hands the weights to their parameters. On a GPU only the stream waits for them, and not the host."""
        for parameter, weight in zip(self._parameters, self._weights(), strict=True):
            if stage3.is_missing(parameter):  # DeepSpeed gathers one that is read outside its module
                stage3.set_gathered(parameter, weight)

    def _weights(self) -> list[Tensor]:
        if self._ranks == 1:
            return self._shards
        self._work.wait()
        if len(self._shards) == 1:
            return [self._received]
        sizes = [shard.numel() for shard in self._shards]
        by_rank = [self._received.new_empty(self._ranks, size) for size in sizes]
        torch.split_with_sizes_copy(self._received.view(self._ranks, -1), sizes, dim=1, out=by_rank)
        return [weight.view(-1) for weight in by_rank]
