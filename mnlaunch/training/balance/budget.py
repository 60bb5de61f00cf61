"""How many tokens a regrouped micro-batch may hold."""

from typing import TYPE_CHECKING, Any

from datasets import Dataset
from pyarrow import compute, types

if TYPE_CHECKING:
    from mnlaunch.training.trainers.mixin import ParallelTrainer


def token_budget(trainer: "ParallelTrainer") -> int:
    """What `batch.micro` of the longest rows would take, or what the device has room for if the job leaves it unset.

    A step may always use as much as its largest micro-batch would have taken without balancing. So 0 is safe.
    """
    budget = trainer.args.per_device_train_batch_size * _longest_row(trainer.train_dataset, trainer.data_collator)
    if trainer.rank_context.config.fills_memory:
        return max(budget, trainer.room.tokens)
    return budget


def _longest_row(rows: Any, collator: Any) -> int:
    """The tokens that the longest row takes in a padded batch. It is 0 where finding out would mean reading them."""
    is_stock_collator = type(collator).__module__.startswith(("transformers.", "trl."))
    if not is_stock_collator:
        return 0
    # A selection keeps the whole table, and a transform makes other rows of it.
    if not isinstance(rows, Dataset) or not len(rows) or len(rows) != len(rows.data) or rows.format["type"] == "custom":
        return 0

    lists = {field.name for field in rows.data.schema if types.is_nested(field.type)}

    def lengths(column: str) -> Any:
        return compute.list_value_length(rows.data.column(column))

    if "input_ids" in lists:
        return int(compute.max(lengths("input_ids")).as_py())
    if {"prompt_ids", "chosen_ids", "rejected_ids"} <= lists:
        completions = compute.max_element_wise(lengths("chosen_ids"), lengths("rejected_ids"))
        longest = int(compute.max(compute.add(lengths("prompt_ids"), completions)).as_py())
        return 2 * min(longest, getattr(collator, "max_length", None) or longest)
    return 0
