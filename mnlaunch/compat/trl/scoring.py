"""The kernel with which TRL's trainers score tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from mnlaunch.compat.targets import Target
from mnlaunch.findings import Failure, Finding

_KERNEL = Target("trl.trainer.utils:_ChunkedLogProbFunction")
_STOCK_KERNEL = Target("trl.kernels:ChunkedLogProbFunction")
Target(
    "trl.kernels:ChunkedLogProbFunction.forward",
    "ctx hidden weight bias targets temperature chunk_size final_logit_softcapping logit_scale outputs "
    "support_ids score_ids",
)
Target("trl.trainer.utils:add_fused_lm_head", uses="_ChunkedLogProbFunction _use_triton")
_SELECTS_TOKENS = Target("trl.trainer.utils:_use_triton", "device")
_is_selected = ContextVar("is_selected", default=False)

# The type of `mnlaunch.training.loss.token_scores`, which this package may not import.
ScoreTokens = Callable[..., tuple[Tensor, ...]]

_CHOSEN_IDS = Finding(
    "script-unsupported",
    "The loss asks for support_ids or score_ids, which a head that TP has split cannot score.",
    "set `splits_head = False` in the Trainer's class.",
)


def score_only_labelled_tokens() -> None:
    """TRL picks out the labelled tokens before the head only where it has Triton. This makes it do so everywhere."""
    _SELECTS_TOKENS.replace(lambda _device: not _is_selected.get())


@contextmanager
def tokens_already_selected() -> Iterator[None]:
    """Inside, the head gets only labelled tokens, so TRL need not wait for the device to pick them out."""
    before = _is_selected.set(True)
    try:
        yield
    finally:
        _is_selected.reset(before)


def score_heads_with(scores: ScoreTokens, applies_to: Callable[[Tensor], object]) -> None:
    """Replaces the kernel of TRL's losses, for the heads whose weight `applies_to` picks.

    That kernel multiplies by `lm_head.weight` itself, so under TP each rank would score only its own slice of the
    vocabulary. Nothing else is replaced: masks, loss types and metrics stay TRL's.
    """
    stock = _STOCK_KERNEL.get()

    class ScoringKernel:
        @staticmethod
        def apply(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *options: Any) -> tuple:
            temperature, _chunk, softcap, scale, _outputs, *chosen_ids = options
            if not applies_to(weight):
                return tuple(stock.apply(hidden, weight, bias, targets, *options))
            if any(ids is not None for ids in chosen_ids):
                raise Failure(_CHOSEN_IDS)
            # Dividing the capped logits is the same as dividing both the scale and the cap.
            if softcap:
                softcap /= temperature
            return *scores(hidden, weight, bias, targets, scale / temperature, softcap), None

    _KERNEL.replace(ScoringKernel)
