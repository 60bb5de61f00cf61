"""T5's head, which transformers 4 and 5 configure differently.

In transformers 4, `tie_word_embeddings` both ties the head and scales the decoder's output. transformers 5 has
`scale_decoder_outputs` for the second, and ties whatever the files leave out. It always saves `tie_word_embeddings` as
true, so transformers 4 would tie and scale Flan-T5, which does neither.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from mnlaunch.artifacts.portable import refuse_older_releases

_CLASSES = ("T5ForConditionalGeneration", "MT5ForConditionalGeneration", "UMT5ForConditionalGeneration")
_HEAD = "lm_head.weight"
_EMBEDDING = "shared.weight"


def with_head_for_older_releases(
    tensors: Iterable[tuple[str, Tensor]], config: dict[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    """Passes on a model's tensors. For T5 it adds the head where transformers 4 needs one, and then edits `config`."""
    if set(config.get("architectures") or ()).isdisjoint(_CLASSES):
        yield from tensors
        return
    seen = {}
    for name, tensor in tensors:
        if name in (_HEAD, _EMBEDDING):
            seen[name] = tensor
        yield name, tensor

    scales = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
    if config["model_type"] == "mt5":  # which never does in transformers 5
        scales = False
    config["tie_word_embeddings"] = scales
    if not scales and _HEAD not in seen:
        yield _HEAD, seen[_EMBEDDING].clone()
    if scales and len(seen) == 2 and not seen[_HEAD].equal(seen[_EMBEDDING]):
        refuse_older_releases(config, "it scales its output, and has a head of its own")
