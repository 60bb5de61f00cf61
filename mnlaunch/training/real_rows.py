"""Keeps the padding samples of an exact loader out of losses, metrics and predictions. See `sampler` for the terms."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils.data import DataLoader

from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel.collectives import all_gather
from mnlaunch.training.model.tensor_parallel.splits import Split
from mnlaunch.training.sampler import IGNORED_LABEL, Counted, counted


class RealRows:
    """Remembers how many real rows each micro-batch has, so that the model and the loss see ordinary batches.

    A count is None for a batch of any other loader, all of whose rows are taken for real.

    Attributes:
        of_step: The counts of this rank's micro-batches in the running step.
        padding_batches: Those micro-batches that are only a padding sample.
        current: The count of the micro-batch that is being trained on or evaluated.
        is_evaluating: Whether that one comes from an `EvaluationLoader`.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.of_step: list[int | None] = []
        self.padding_batches: list[Any] = []
        self.current: int | None = None
        self.is_evaluating = False
        self._mesh = mesh
        self._factors: list[float] = []  # for the losses of the step's micro-batches
        self._current_factor = 1.0

    @property
    def is_padding(self) -> bool:
        """Whether the current micro-batch is only a padding sample."""
        return self.current == 0

    def noting_step(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Passes on the micro-batches of a step, which are all fetched before the first is trained on."""
        self.of_step = []
        self.padding_batches = []
        self._factors = []
        for batch, count in map(counted, batches):
            self.of_step.append(count)
            self._factors.append(0.0 if count == 0 else 1.0)
            if count == 0:
                self.padding_batches.append(batch)
            yield batch

    def note_regrouped(self, counts: Sequence[int]) -> None:
        """Balancing has put other micro-batches in the place of the step's, with these numbers of real rows."""
        self.of_step = list(counts)
        self._factors = [float(count > 0) for count in counts]

    def without_padding_labels(self, batches: list[Any]) -> list[Any]:
        """The batches as their labels are to be counted."""
        padding = set(map(id, self.padding_batches))
        return [without_labels(batch) if id(batch) in padding else batch for batch in batches]

    def without_padding_tokens(self, batch: Any) -> Any:
        """A micro-batch of the running step as its tokens are to be counted. A padding sample has none."""
        if not isinstance(batch, Mapping) or not any(batch is padding for padding in self.padding_batches):
            return batch
        return {name: value[:0] for name, value in batch.items() if isinstance(value, Tensor) and value.ndim}

    def weigh_means(self, weights: Sequence[int], total: float | None = None) -> None:
        """For a step in which each micro-batch's loss is a mean.

        Trainer takes the plain mean of those means over the micro-batches, and the engine over the ranks. Afterwards,
        `weighted` turns that into a mean in which each of this rank's micro-batches counts by its entry of `weights`.
        It is a collective, unless `total` gives the sum of all ranks' weights.
        """
        if total is None:
            (total,) = self._mesh.sum_over_loss_axis([sum(weights)])
        self._factors = [weight * len(weights) * self._mesh.loss.size / total for weight in weights]

    @contextmanager
    def training_on(self, index: int) -> Iterator[None]:
        """Inside, the step's micro-batch `index` is the current one."""
        if index < len(self.of_step):  # a script's own loop may not have fetched it through `noting_step`
            self.current = self.of_step[index]
            self._current_factor = self._factors[index]
        try:
            yield
        finally:
            self.current = None
            self._current_factor = 1.0

    def weighted(self, result: Any) -> Any:
        """What `compute_loss` has returned for the current micro-batch, with its weight. Padding has a weight of 0."""
        return result if self._current_factor == 1.0 else scale_loss(result, self._current_factor)

    @contextmanager
    def weighing_later(self) -> Iterator[None]:
        """Inside, `weighted` changes nothing. It is for a `compute_loss` that calls another, and is weighted itself."""
        factor = self._current_factor
        self._current_factor = 1.0
        try:
            yield
        finally:
            self._current_factor = factor

    def noting_evaluation(self, batches: Iterable[Counted]) -> Iterator[Any]:
        """Passes on the batches of an evaluation, each of which is the current one until the next is fetched."""
        self.is_evaluating = True
        try:
            for batch, count in batches:
                self.current = count
                yield batch
        finally:
            self.current = None
            self.is_evaluating = False


def without_labels(batch: Any) -> Any:
    """A copy of a batch in which no label counts."""
    if not isinstance(batch, Mapping):  # such as the list of prompts that GRPO gets
        return batch
    masked = dict(batch)
    for name in ("labels", "shift_labels"):
        if isinstance(masked.get(name), Tensor):
            masked[name] = torch.full_like(masked[name], IGNORED_LABEL)
    return masked


def scale_loss(result: Any, factor: Tensor | float) -> Any:
    """Multiplies the loss in what `compute_loss` returns, which is a loss, or a loss and the model's outputs."""
    if isinstance(result, tuple):
        loss, outputs = result
        return scale_loss(loss, factor), outputs
    if isinstance(factor, Tensor):  # it is 0 for a batch with no label, whose mean is NaN
        return torch.where(factor > 0, result, 0) * factor
    return result * factor


def _holds_tensors(values: list[Any]) -> bool:
    tensors: list[Tensor] = []
    recursively_apply(tensors.append, values)
    return bool(tensors)


class EvaluationLoader:
    """An exact loader as Trainer's evaluation loop gets it, with the gather that keeps only real rows.

    The loop then sees the batches of one process, in order, and so computes the same loss and metrics.

    Args:
        trims: Whether one process would trim a short batch's losses to its rows. See `_trimmed`.
        balance: Passes on the batches, in the same order, and may add to each.
    """

    def __init__(
        self,
        loader: DataLoader,
        batch_size: int,
        real_rows: RealRows,
        mesh: Mesh,
        trims: bool,
        balance: Callable[[Iterable[Counted]], Iterable[Counted]],
    ) -> None:
        self._balance = balance
        self._trims = trims
        self.dataset = loader.dataset
        self.batch_size = batch_size
        self._loader = loader
        self._real_rows = real_rows
        self._mesh = mesh

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._real_rows.noting_evaluation(self._balance(map(counted, self._loader)))

    def gather(self, values: Any) -> Any:
        """A collective that joins all ranks' losses, logits or labels of the current batches."""
        if isinstance(values, list) and not _holds_tensors(values):
            return self._gather_objects(values)
        return recursively_apply(self._gather_tensor, values)

    def _gather_objects(self, own: list[Any]) -> list[Any]:
        """A list with an entry for each row, such as a text. Stock needs `eval_use_gather_object` for it."""
        by_rank = self._mesh.gather([] if self._real_rows.is_padding else own)
        return [entry for entries in by_rank[:: self._mesh.worker_size] for entry in entries]

    def _gather_tensor(self, own: Tensor) -> Tensor:
        own = self._trimmed(torch.atleast_1d(own))
        axis = self._mesh.batch
        shapes = self._mesh.exchange(own.shape)[:: self._mesh.worker_size]
        rows = tuple(int(shape[0]) for shape in shapes)
        if own.ndim > 1:  # each batch is as wide as its longest row
            width = max(int(shape[1]) for shape in shapes if shape[0])
            widened = own.new_full((len(own), width, *own.shape[2:]), IGNORED_LABEL)
            if len(own):
                widened[:, : own.shape[1]] = own
            own = widened
        return all_gather(own, Split(0, rows), axis.group)

    def _trimmed(self, tensor: Tensor) -> Tensor:
        """The loop repeats a batch's loss once for each row of a full batch.

        One process trims that to a short batch's rows, unless it uses plain `gather`, as Seq2SeqTrainer does, or
        does not know where a stream ends.
        """
        count = self._real_rows.current
        if count == 0:
            return tensor[:0]
        is_trimmed = count is not None and count < self.batch_size and self._trims
        return tensor[:count] if is_trimmed else tensor
