"""`Balancer`: gives one Trainer its regrouped micro-batches, in training and in evaluation."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from mnlaunch.compat.transformers.trainer import counts_first_label
from mnlaunch.training.balance import rules
from mnlaunch.training.balance.budget import token_budget
from mnlaunch.training.balance.forward import FORWARD, LeanForward, batch_on_device, sharing_a_pass
from mnlaunch.training.balance.rows import Row, padded, sequences_of
from mnlaunch.training.balance.step import StepDealer
from mnlaunch.training.engines.base import ShardingEngine
from mnlaunch.training.sampler import Counted

if TYPE_CHECKING:
    from mnlaunch.training.trainers.mixin import ParallelTrainer

# Trainer's loop counts on a fixed number of micro-batches in a step. This takes the place of each that is not needed.
SKIPPED: dict[str, Any] = {}

_EVALUATION_WINDOW = 64  # the most batches that share one pass


@dataclass(frozen=True)
class BalancedStep:
    """This rank's micro-batches, as many as the loader gave, with the `SKIPPED` ones first. See `DealtStep`."""

    batches: list[Any]
    real_rows: list[int]
    labels: int
    tokens: int
    rows: int


class Balancer:
    """Every method that takes batches is a collective.

    Attributes:
        is_on: Whether this training or evaluation is balanced.
    """

    def __init__(self, trainer: "ParallelTrainer") -> None:
        self.is_on = False
        self._trainer = trainer
        self._said: set[str] = set()

    @property
    def _is_wanted(self) -> bool:
        context = self._trainer.rank_context
        return context.config.balance == "auto" and isinstance(context.engine, ShardingEngine)

    def applies(self) -> bool:
        """Whether the Trainer, as it is now, can be balanced. Its loaders must then leave the batches on the host."""
        return self._is_wanted and rules.why_left_alone(self._trainer) is None

    def start(self) -> None:
        """Looks at the Trainer as it is now, since a script may have changed it."""
        self.is_on = self.applies()
        if self._is_wanted and not self.is_on and self._trainer.is_in_train:
            self._say("The micro-batches are not balanced", rules.why_left_alone(self._trainer))
        vars(self).pop("_dealer", None)

    @cached_property
    def _dealer(self) -> StepDealer:
        """It is made for the first batches, when a reference model is ready too."""
        trainer = self._trainer
        args = trainer.args
        freedom = rules.freedom_of(trainer)
        self._say("Rows stay in their micro-batches", freedom.why_not_moved)
        self._say("Rows are padded, and not joined", freedom.why_not_joined)
        splits_packs = not getattr(args, "packing", False)
        micro_batch = args.per_device_train_batch_size
        budget = token_budget(trainer)
        return StepDealer(trainer.mesh, freedom, budget, micro_batch, splits_packs, counts_first_label(trainer))

    def _say(self, what: str, why: str | None) -> None:
        if why and what not in self._said:
            self._said.add(what)
            self._trainer.mesh.say(f"{what}: {why}.")

    def step(self, batches: list[Any], real_rows: list[int | None]) -> BalancedStep | None:
        """Regroups this rank's micro-batches with those of the others. None if they are to be trained as they are."""
        if not self.is_on or not batches:
            return None
        dealt = self._dealer.deal(batches, real_rows)
        if dealt is None:
            self._say("Some steps are not balanced", "a batch holds more than tokens that are padded on the right")
            return None
        skipped = len(batches) - len(dealt.rounds)
        micro_batches = [SKIPPED] * skipped + [self._micro_batch(rows) for rows in dealt.rounds]
        return BalancedStep(micro_batches, [0] * skipped + dealt.real_rows, dealt.labels, dealt.tokens, dealt.rows)

    def _micro_batch(self, rows: list[Row]) -> dict[str, Any]:
        trainer = self._trainer
        device = trainer.mesh.device
        joins = self._dealer.freedom.joins
        is_pair = len(rows[0].sequences) == 2
        if is_pair or trainer.has_batch_loss:  # TRL computes these losses, from a batch of the usual form
            return sharing_a_pass([padded(rows)], [rows], joins, device)[0]
        if trainer.method_spec is None and not joins:
            return batch_on_device(padded(rows), device)
        forward = LeanForward(sequences_of(rows), joins, device)
        if trainer.method_spec is None:  # the model computes its own loss
            return forward.inputs | {"logits_to_keep": forward.scored}
        return forward.inputs | {FORWARD: forward}

    def evaluation(self, batches: Iterable[Counted]) -> Iterator[Counted]:
        """Passes on an evaluation's batches. They stay what they are, but several share one forward pass."""
        batches = iter(batches)
        while window := list(islice(batches, _EVALUATION_WINDOW if self.is_on else 1)):
            if self.is_on and self._trainer.method_spec is not None:
                yield from self._sharing_passes(window)
            else:
                yield from window

    def _sharing_passes(self, window: list[Counted]) -> Iterator[Counted]:
        dealer = self._dealer
        mesh = dealer.mesh
        freedom = dealer.freedom
        batches = [batch for batch, _ in window]
        rows = [dealer.rows_of(batch) or [] for batch in batches]
        by_rank = mesh.exchange([sum(sum(row.lengths) for row in own) for own in rows])
        if not all(map(all, by_rank)):
            yield from window
            return

        shares = freedom.moves and freedom.joins and freedom.longest_to_move is None
        for group in _groups(by_rank, dealer.budget if shares else 0):
            with_parts = sharing_a_pass(batches[group], rows[group], freedom.joins, mesh.device)
            yield from zip(with_parts, (count for _, count in window[group]), strict=True)


def _groups(tokens_by_rank: list[list[float]], budget: int) -> Iterator[slice]:
    """Cuts a window into runs of batches that are within the budget on every rank, or have only one batch."""
    count = len(tokens_by_rank[0])
    start = 0
    for end in range(1, count + 1):
        if end == count or any(sum(tokens[start : end + 1]) > budget for tokens in tokens_by_rank):
            yield slice(start, end)
            start = end
