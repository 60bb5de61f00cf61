"""Measures how long this rank's GPU takes for its own work, apart from any collective.

The time of a step cannot tell: collectives make it equal on all ranks. Nor can the time of NCCL's collectives, which
overlap the computation under ZeRO-3 and FSDP2. A linear layer's `forward` holds no collective and waits for none,
because TP and the engines communicate in hooks around it. So a few of those are timed, between two CUDA events.
"""

import time
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mnlaunch.supervision.stalls import LayerTimes

_TIMED_LAYERS = 4
_MOST_CALLS = 256  # timed in one step


@dataclass
class _Call:
    """One forward call of a timed layer. On a CPU it has no events, and only its work is counted."""

    began: float  # on the host's clock
    input_elements: int
    start: torch.cuda.Event | None
    end: torch.cuda.Event | None = None
    work: int = 0
    launch_seconds: float = 0

    def has_ended(self) -> bool:
        return self.end is None or self.end.query()


class LayerTimer:
    """Times a few of a model's linear layers in every training micro-batch. It never waits for the device.

    Make it once the model is sharded: its hooks must lie inside those of TP and the engine.
    """

    def __init__(self, model: nn.Module) -> None:
        self._running: _Call | None = None
        self._this_step: list[_Call] = []
        self._last_step: list[_Call] = []
        self._hooks: list[RemovableHandle] = []

        # Functions and not methods, which a deep copy of the model would copy with their events.
        def before(_layer: nn.Module, inputs: tuple) -> None:
            if not torch.compiler.is_compiling():  # a compiled graph must not break here
                self._begin(inputs)

        def after(_layer: nn.Module, _inputs: tuple, output: object) -> None:
            if not torch.compiler.is_compiling():
                self._end(output)

        for layer in layers_to_time(model):
            self._hooks.append(layer.register_forward_pre_hook(before))
            self._hooks.append(layer.register_forward_hook(after, prepend=True))

    def _begin(self, inputs: tuple) -> None:
        self._running = None
        if not torch.is_grad_enabled() or len(self._this_step) >= _MOST_CALLS:
            return
        if not inputs or not isinstance(inputs[0], Tensor):
            return
        on_gpu = inputs[0].is_cuda
        if on_gpu and torch.cuda.is_current_stream_capturing():
            return
        began = time.perf_counter()
        start = _recorded_event() if on_gpu else None
        self._running = _Call(began, inputs[0].numel(), start)

    def _end(self, output: object) -> None:
        call = self._running
        self._running = None
        if call is None or not isinstance(output, Tensor):
            return
        if call.start is not None:
            call.end = _recorded_event()
            call.launch_seconds = time.perf_counter() - call.began
        call.work = call.input_elements * output.shape[-1]
        self._this_step.append(call)

    def end_step(self, totals: LayerTimes) -> LayerTimes:
        """Returns `totals` plus the calls of the step before this one, since the device may still be in this one."""
        for call in self._last_step:
            if call.has_ended():
                totals = _add(totals, call)
        self._last_step = self._this_step
        self._this_step = []
        return totals

    def remove(self) -> None:
        """Takes the hooks off the model."""
        for hook in self._hooks:
            hook.remove()


def _recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _add(totals: LayerTimes, call: _Call) -> LayerTimes:
    totals = replace(totals, calls=totals.calls + 1, work=totals.work + call.work)
    if call.start is None or call.end is None:
        return totals
    return replace(
        totals,
        device_seconds=totals.device_seconds + call.start.elapsed_time(call.end) / 1000,
        launch_seconds=totals.launch_seconds + call.launch_seconds,
    )


def layers_to_time(model: nn.Module) -> list[nn.Module]:
    """A few linear layers of the size that holds most of the model's weights, spread over its depth.

    Those are usually the MLPs' projections, and never the head or an adapter.
    """
    layers_by_size: dict[int, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        if size := _weight_count(module):
            layers_by_size[size].append(module)
    repeated = [size for size, layers in layers_by_size.items() if len(layers) > 1]
    if not repeated:
        return []
    main_size = max(repeated, key=lambda size: size * len(layers_by_size[size]))
    layers = layers_by_size[main_size]
    count = min(_TIMED_LAYERS, len(layers))
    return [layers[index * len(layers) // count] for index in range(count)]


def _weight_count(module: nn.Module) -> int:
    """A linear layer's number of weights, or 0 for another module. The weight itself may be sharded or quantized."""
    if isinstance(module, nn.Linear):
        return module.in_features * module.out_features
    return getattr(module, "nx", 0) * getattr(module, "nf", 0)  # transformers' Conv1D, as in GPT-2
