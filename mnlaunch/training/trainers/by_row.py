"""Gives each row that an online trainer completes its own seed, and its own step to be trained in."""

import zlib
from typing import Any

from mnlaunch.compat.transformers.generation import with_last_processor
from mnlaunch.compat.trl.online import ordering_rows
from mnlaunch.training.mesh import Axis
from mnlaunch.training.sampling import RowSampler

_ONE_RANK = Axis(size=1, rank=0, group=None)


class SamplesByRow:
    """Goes before one of TRL's online trainers among a class's bases. It needs nothing else of mnlaunch."""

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
        accumulation = self.args.gradient_accumulation_steps
        steps, rest = divmod(getattr(self.args, "steps_per_generation", accumulation), accumulation)
        if steps < 2 or rest:
            return super()._prepare_inputs(*args, **kwargs)  # type: ignore[misc]

        def in_turn(rows: int) -> list[int]:
            return sorted(range(rows), key=lambda row: row % steps)

        with ordering_rows(type(self), in_turn):
            return super()._prepare_inputs(*args, **kwargs)  # type: ignore[misc]
