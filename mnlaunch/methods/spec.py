"""`MethodSpec`: everything that the rest of mnlaunch needs to know about one training method."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# A job's `train` section, after the job file's loader has given each value its type.
TrainOptions = Mapping[str, Any]


@dataclass(frozen=True)
class OptionProblem:
    """A reason to refuse an option under `train`. The message reads "train.OPTION PROBLEM."."""

    code: str
    option: str
    problem: str
    fix: str


def _never(_train: TrainOptions) -> bool:
    return False


def _no_problems(_train: TrainOptions) -> Iterable[OptionProblem]:
    return ()


@dataclass(frozen=True)
class MethodSpec:
    """One value of the job's `method`.

    Classes are named as "module:Class", for `pkgutil.resolve_name`, so that a login node can read a spec without torch.

    Attributes:
        name: The value of `method`.
        config_class: TRL's dataclass of the method's options.
        stock_trainer: TRL's trainer. `mnlaunch verify` compares a layout with one process of it.
        trainer: mnlaunch's subclass of that trainer.
        text_collator: TRL's collator for rows of text. With it, a multimodal model's other towers are frozen.
        encoder_decoder_trainer: The subclass for a model such as T5, or None if the method refuses one.
        row_form: Whether a row is one example, or a prompt with a chosen and a rejected completion.
        option_problems: What TRL would refuse only once the weights have loaded, or in the first step.
        runs_reference: Whether each micro-batch also goes through a frozen reference model.
        disables_dropout: Whether the trainer turns the model's dropout off.
        has_batch_loss: Whether a row's loss depends on the other rows of its micro-batch.
        loss_options: Prefixes of the method's own options that change the loss. `verify` keeps them.
        recorded_options: The method's own options that a checkpoint records, so that a resumed run reports a change.
        fixed_options: Its own options that a resumed run cannot change, each with the reason.
        incidental_options: Its own options that do not change what is learnt.
    """

    name: str
    config_class: str
    stock_trainer: str
    trainer: str
    text_collator: str
    encoder_decoder_trainer: str | None = None
    row_form: Literal["example", "pair"] = "example"
    option_problems: Callable[[TrainOptions], Iterable[OptionProblem]] = _no_problems
    runs_reference: Callable[[TrainOptions], bool] = _never
    disables_dropout: Callable[[TrainOptions], bool] = _never
    has_batch_loss: Callable[[TrainOptions], bool] = _never
    loss_options: tuple[str, ...] = ()
    recorded_options: tuple[str, ...] = ()
    fixed_options: Mapping[str, str] = field(default_factory=dict, hash=False)
    incidental_options: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        """The method's name in a message."""
        return self.name.upper()

    @property
    def sequences_per_row(self) -> int:
        return 2 if self.row_form == "pair" else 1
