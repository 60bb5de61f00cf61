"""How much room a job's checkpoints take in output_dir."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class SaveSchedule:
    """The trainer's options that decide how many checkpoints are kept. The defaults are transformers'.

    Attributes:
        save_steps: Below 1, a share of all steps.
        steps: In the whole run, if that is known.
    """

    strategy: str = "steps"
    save_steps: float = 500
    limit: int | None = None
    only_model: bool = False
    steps: int | None = None
    epochs: float = 3

    @property
    def saves(self) -> int:
        """How many the job asks for. It is 1 where that cannot be told."""
        if self.strategy == "epoch":
            return math.ceil(self.epochs)
        if self.strategy != "steps" or self.save_steps <= 0:
            return 1
        if self.save_steps < 1:
            return math.ceil(1 / self.save_steps)
        return math.ceil((self.steps or 1) / self.save_steps)

    @property
    def most_at_once(self) -> int:
        """A new checkpoint is written before the one that it replaces goes."""
        if self.limit and self.limit > 0:
            return min(self.saves, self.limit + 1)
        return self.saves

    def peak_bytes(self, model_bytes: int, checkpoint_bytes: int) -> int:
        """The most that the checkpoints and the final model take at any time."""
        if self.strategy == "no":  # a stop still saves one
            return model_bytes + checkpoint_bytes
        if self.only_model:  # an interim checkpoint is a full one, and so is the one that replaces it
            return (self.most_at_once + 1) * model_bytes + 2 * checkpoint_bytes
        return model_bytes + (self.most_at_once + 1) * checkpoint_bytes  # with an interim one
