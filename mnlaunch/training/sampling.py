"""Makes the completions that an online trainer samples depend on the seed, the step and the row, and not on the layout.

Each row of the global batch has a generator of its own. The token is the argmax of the probabilities divided by
exponential noise, which is a sample of them. Unlike a search in their cumulative sum, it hardly ever changes
with rounding.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mnlaunch.training.mesh import Axis

_ONE_RANK = Axis(size=1, rank=0, group=None)
ONLINE_TRAINERS = ("GRPOTrainer", "RLOOTrainer", "DistillationTrainer")


class RowSampler:
    """The last logits processor of one `generate`. It chooses each row's token, and rules out all others.

    Args:
        seeds: One for each row.
        tp: The ranks that must go on with the same tokens, even if their logits differ in the last bit.
        samples: Whether to sample. Otherwise it takes the likeliest token.
    """

    def __init__(self, seeds: Sequence[int], tp: Axis, samples: bool) -> None:
        self._seeds = seeds
        self._tp = tp
        self._samples = samples
        self._generators: list[torch.Generator] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._samples:
            scores = scores - self._noise_like(scores).log()
        tokens = scores.argmax(-1, keepdim=True)
        if self._tp.size > 1:
            dist.broadcast(tokens, group=self._tp.group, group_src=0)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)

    def _noise_like(self, scores: Tensor) -> Tensor:
        if not self._generators:
            self._generators = [torch.Generator(scores.device).manual_seed(seed) for seed in self._seeds]
        noise = torch.empty_like(scores)
        for row, generator in zip(noise, self._generators, strict=True):
            row.exponential_(generator=generator)
        return noise.clamp_(min=torch.finfo(noise.dtype).tiny)


class SamplesByRow:
    """Goes before one of TRL's `ONLINE_TRAINERS` among a class's bases. It needs nothing else of mnlaunch."""

    args: Any
    model: Any
    state: Any
    _counted_for: tuple[bool, int] | None = None  # whether training, and the step
    _rows_before = 0  # that all workers have completed in that step, or in the running evaluation

    def sampling_axes(self) -> tuple[Axis, Axis]:
        """The ranks that share the rows, and those that share one model."""
        return _ONE_RANK, _ONE_RANK

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._counted_for = None
        return super().evaluation_loop(*args, **kwargs)  # type: ignore[misc]

    def _generate(self, prompts: list[Any]) -> Any:
        from mnlaunch.compat.transformers.generation import with_last_processor

        seeds = self._next_seeds(len(prompts))
        _, tp = self.sampling_axes()
        with with_last_processor(lambda samples: RowSampler(seeds, tp, samples)):
            return super()._generate(prompts)  # type: ignore[misc]

    def _next_seeds(self, rows: int) -> list[int]:
        workers, _ = self.sampling_axes()
        moment = (self.model.training, self.state.global_step)
        if moment != self._counted_for:
            self._counted_for = moment
            self._rows_before = 0
        full_batch = rows if self.model.training else self.args.eval_batch_size
        first = self._rows_before + workers.rank * full_batch
        self._rows_before += workers.size * full_batch
        return [zlib.crc32(repr((self.args.seed, moment, row)).encode()) for row in range(first, first + rows)]

    def _prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        """Where one generation serves several steps, TRL would deal each worker's rows to them at random."""
        from mnlaunch.compat.trl.online import ordering_rows

        accumulation = self.args.gradient_accumulation_steps
        steps, rest = divmod(getattr(self.args, "steps_per_generation", accumulation), accumulation)
        if steps < 2 or rest:
            return super()._prepare_inputs(*args, **kwargs)  # type: ignore[misc]

        def in_turn(rows: int) -> list[int]:
            return sorted(range(rows), key=lambda row: row % steps)

        with ordering_rows(type(self), in_turn):
            return super()._prepare_inputs(*args, **kwargs)  # type: ignore[misc]


def sample_by_row() -> None:
    """Gives the online trainers of a plain Python process the sampling that they have in a rank."""
    from mnlaunch.compat.transformers.loop import trl_bases
    from mnlaunch.compat.transformers.trainer import substitute_classes

    def with_sampling(scripts_class: type) -> type:
        if trl_bases(scripts_class).keys().isdisjoint(ONLINE_TRAINERS):
            return scripts_class
        return type(scripts_class.__name__, (SamplesByRow, scripts_class), {"__module__": scripts_class.__module__})

    substitute_classes(with_sampling)
