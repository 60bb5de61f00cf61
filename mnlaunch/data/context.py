"""How many tokens a model can take in one sequence."""

from typing import NamedTuple

from transformers import PreTrainedConfig

# transformers maps other families' names, such as GPT-2's n_positions, to the first.
_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")


class Context(NamedTuple):
    """A model's context.

    Attributes:
        length: In tokens.
        is_table: Whether the model looks its positions up in a table, and so crashes on a longer sequence.
    """

    length: int
    is_table: bool


def context_of(config: PreTrainedConfig) -> Context | None:
    """None for a model whose config states no limit, such as BLOOM, Mamba or T5."""
    text = config.get_text_config()
    lengths = [getattr(text, key, None) for key in _LENGTH_KEYS]
    length = next((each for each in lengths if isinstance(each, int) and each > 0), None)
    if length is None:
        return None
    rope = getattr(text, "rope_parameters", None)
    if not rope:
        return Context(length, is_table=True)
    # A config with scaled RoPE may still state the length from before the scaling.
    is_stated_unscaled = (rope.get("original_max_position_embeddings") or length) == length
    if rope.get("rope_type") in ("dynamic", "yarn") and is_stated_unscaled:
        length = int(length * (rope.get("factor") or 1))
    return Context(length, is_table=False)
