"""A vocabulary-parallel loss: token log-probabilities from a head that TP has split, without holding all the logits.

Each rank walks over its part of the vocabulary in chunks, and reduces a chunk's logits to a few statistics for each
token. Those are merged over the chunks and then over the ranks, so the logits themselves never cross the TP group.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from trl.trainer.utils import maybe_gather_lm_head_ctx

from mnlaunch.compat.torch.distributed import all_gather_single
from mnlaunch.training.model.autocast import compute_dtype
from mnlaunch.training.model.kernels.check import KernelCheck, tokens_for
from mnlaunch.training.model.kernels.compiler import kernel
from mnlaunch.training.model.tensor_parallel import collectives
from mnlaunch.training.model.tensor_parallel.splits import mesh_of_shard, split_of

# Logits held at once. A CPU gains from staying near its cache, a GPU from fewer and larger products.
CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 26}
_CHUNK_STEP = 256  # a chunk's width is a multiple of this
_VECTOR = 16  # a kernel loads logits in vectors only if it knows that a row is a whole number of them


class Scores(NamedTuple):
    """What TRL needs of the logits, under its names and in its order. Each has one number for each token.

    Only the first two have gradients.

    Attributes:
        log_probs: The log-probability of the target.
        entropy: The entropy of the distribution.
        log_sum_sq_probs: The log of the sum of the squared probabilities.
        mean_logits: The mean over the vocabulary.
        is_top1: Whether the target is the argmax.
    """

    log_probs: Tensor
    entropy: Tensor
    log_sum_sq_probs: Tensor
    mean_logits: Tensor
    is_top1: Tensor


class _Summary(NamedTuple):
    """Statistics of the logits in a part of the vocabulary, with one number for each token.

    Kernels and collectives carry them stacked in this order, as [7, tokens].

    Attributes:
        log_z: The log of the sum of exp(logit).
        log_z_squares: The log of the sum of exp(2 logit).
        expected: The mean logit, weighted by the softmax over this part.
        target: The target's logit, or 0 if the target is in another part.
        total: The sum of the logits.
        best: The largest logit.
        best_earlier: The largest logit of an id below the target's.
    """

    log_z: Tensor
    log_z_squares: Tensor
    expected: Tensor
    target: Tensor
    total: Tensor
    best: Tensor
    best_earlier: Tensor


def token_scores(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Scores:
    """Scores each token's target. If TP has split the head, this is a collective of the TP group.

    Args:
        hidden: The last hidden states, [tokens, hidden].
        weight: The head's weight, [vocabulary, hidden], or this rank's shard of it.
        bias: The head's bias, likewise.
        targets: Each token's target, as an id in the full vocabulary.
        scale: A factor on the logits.
        softcap: If set, the scaled logits become `softcap * tanh(logits / softcap)`.
    """
    vocabulary = len(weight)
    group = None
    if split := split_of(weight):
        tp = mesh_of_shard(weight).tp
        vocabulary = sum(split.sizes)
        group = tp.group
        targets = targets - split.start(tp.rank)
    # The backward pass runs outside autocast, and needs its factors in the dtype of the logits that were kept.
    hidden = hidden.to(compute_dtype(hidden))
    weight = weight.to(hidden.dtype)
    if bias is not None:
        bias = bias.to(hidden.dtype)
    return Scores(*_Scores.apply(hidden, weight, bias, targets, scale, softcap, vocabulary, group))


def comparisons(vocabulary: int, softcap: float | None, device: torch.device) -> list[KernelCheck]:
    """Checks of the kernels that a rank with this much of the vocabulary runs, each against its own code uncompiled."""
    tokens = tokens_for(device)
    width = 8 * tokens
    targets = torch.arange(1, 1 + tokens, dtype=torch.int32, device=device) * 7
    log_z = torch.linspace(8, 9, tokens, device=device)
    upstream = torch.linspace(-9, 9, tokens, device=device)

    def both(summarize: Callable[..., Tensor], gradients: Callable[..., Tensor], logits: Tensor) -> list[Tensor]:
        summary = summarize(logits, targets, 1.0, softcap)
        return [*summary, gradients(logits, targets, log_z, upstream, 1.0, softcap)]

    fused = partial(both, summarize_chunk, logit_gradients)
    eager = partial(both, summarize_chunk.function, logit_gradients.function)
    vectors = [_VECTOR]
    if vocabulary % _VECTOR:  # the last chunk then has no vectors
        vectors.append(1)
    return [
        KernelCheck(
            f"fused loss in vectors of {vector}", fused, eager, [(tokens, width // vector, vector)], constants=1
        )
        for vector in vectors
    ]


@kernel(2, 1)
def summarize_chunk(logits: Tensor, targets: Tensor, scale: float, softcap: float | None) -> Tensor:
    """The stacked `_Summary` of one chunk. `targets` count from the chunk's first id, and may lie outside it."""
    values = _capped(logits, scale, softcap)
    ids = torch.arange(values.shape[1], device=values.device, dtype=torch.int32)
    target = torch.where(ids == targets[:, None], values, 0).sum(1)
    best_earlier = torch.where(ids < targets[:, None], values, -torch.inf).amax(1)
    best = values.amax(1)
    total = values.sum(1)
    mass = values.sub_(best[:, None]).exp()  # from here on, `values` are less the best
    total_mass = mass.sum(1)
    expected = values.mul_(mass).sum(1) / total_mass + best
    log_z_squares = mass.mul_(mass).sum(1).log() + 2 * best
    log_z = total_mass.log() + best
    return torch.stack([log_z, log_z_squares, expected, target, total, best, best_earlier])


@kernel(2, 1, 1, 1)
def logit_gradients(
    logits: Tensor, targets: Tensor, log_z: Tensor, upstream: Tensor, scale: float, softcap: float | None
) -> Tensor:
    """The gradient of one chunk's logits, given the full vocabulary's `log_z` and the log-probabilities' gradient."""
    values = _capped(logits, scale, softcap)
    cap_slope = 1 - (values / softcap).square() if softcap else None
    ids = torch.arange(values.shape[1], device=values.device, dtype=torch.int32)
    probabilities = values.sub_(log_z[:, None]).exp_()
    gradients = probabilities.neg_().add_(ids == targets[:, None])
    gradients *= scale * upstream[:, None]
    if cap_slope is not None:
        gradients.mul_(cap_slope)
    return gradients.to(logits.dtype)


def _entropy_gradients(
    logits: Tensor, log_z: Tensor, entropy: Tensor, upstream: Tensor, scale: float, softcap: float | None
) -> Tensor:
    """As `logit_gradients`, for the entropy's gradient. Only a loss with an entropy bonus needs it."""
    values = _capped(logits, scale, softcap)
    log_probabilities = values - log_z[:, None]
    gradients = -log_probabilities.exp() * (log_probabilities + entropy[:, None])
    gradients *= scale * upstream[:, None]
    if softcap:
        gradients *= 1 - (values / softcap).square()
    return gradients.to(logits.dtype)


def _capped(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    """The scaled and capped logits, as a copy in fp32. Kernels change it in place, to save memory when uncompiled."""
    values = logits.flatten(1).to(torch.float32, copy=True)
    if scale != 1:
        values *= scale
    if softcap:
        values.div_(softcap).tanh_().mul_(softcap)
    return values


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    """The chunks of this rank's vocabulary, as rows of `weight`."""
    most_logits = CHUNK_LOGITS.get(hidden.device.type, CHUNK_LOGITS["cpu"])
    most_rows = most_logits // max(len(hidden), 1)
    width = max(1, most_rows // _CHUNK_STEP) * _CHUNK_STEP
    return [slice(start, start + width) for start in range(0, len(weight), width)]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: slice) -> Tensor:
    """One chunk's logits as the kernels take them: [tokens, vectors, logits in a vector]."""
    logits = hidden @ weight[rows].t() if bias is None else bias[rows].addmm(hidden, weight[rows].t())
    width = logits.shape[1]
    vector = 1 if width % _VECTOR else _VECTOR
    return logits.unflatten(1, (width // vector, vector))


def _merge(stacked: Tensor) -> Tensor:
    """Merges the summaries of several parts of the vocabulary: [parts, 7, tokens] to [7, tokens]."""
    parts = _Summary(*stacked.unbind(1))
    log_z = parts.log_z.logsumexp(0)
    probability_of_part = (parts.log_z - log_z).exp()
    merged = _Summary(
        log_z=log_z,
        log_z_squares=parts.log_z_squares.logsumexp(0),
        expected=(probability_of_part * parts.expected).sum(0),
        target=parts.target.sum(0),
        total=parts.total.sum(0),
        best=parts.best.amax(0),
        best_earlier=parts.best_earlier.amax(0),
    )
    return torch.stack(merged)


def _merge_ranks(summary: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The summary of the full vocabulary, from each rank's of its own part."""
    everyone = summary.new_empty(dist.get_world_size(group), *summary.shape)
    all_gather_single(everyone.view(-1), summary.view(-1), group=group)
    return _merge(everyone)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to `total`, in fp32 throughout.

    The target's chunk and the others nearly cancel, so rounding each would bias training.
    """
    if left.is_cuda and left.dtype != total.dtype:
        total += torch.mm(left, right, out_dtype=total.dtype)  # some builds' addmm refuses a `total` in fp32
    else:
        total.addmm_(left.float(), right.float())


class _Scores(torch.autograd.Function):
    """The head and the loss in one. The backward pass gets the first chunk's logits, and recomputes the others."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scale: float,
        softcap: float | None,
        vocabulary: int,
        group: dist.ProcessGroup | None,
    ) -> tuple[Tensor, ...]:
        targets = targets.int()
        parts = []
        for rows in reversed(_chunks(hidden, weight)):
            ctx.kept = None  # frees the previous chunk before the next is computed
            ctx.kept = _logits(hidden, weight, bias, rows)
            parts.append(summarize_chunk(ctx.kept, targets - rows.start, scale, softcap))
        merged = _merge(torch.stack(parts)) if len(parts) > 1 else parts[0]
        if group is not None:
            merged = _merge_ranks(merged, group)
        summary = _Summary(*merged)

        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, targets, summary.log_z, summary.expected)
        ctx.head = (weight, bias)  # under ZeRO-3, the backward pass gathers these again
        ctx.options = (scale, softcap, group)
        scores = Scores(
            log_probs=summary.target - summary.log_z,
            entropy=summary.log_z - summary.expected,
            log_sum_sq_probs=summary.log_z_squares - 2 * summary.log_z,
            mean_logits=summary.total / vocabulary,
            # Of equal logits, argmax takes the first.
            is_top1=(summary.target >= summary.best) & (summary.target > summary.best_earlier),
        )
        ctx.mark_non_differentiable(*scores[2:])
        return tuple(scores)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, d_entropy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        hidden, targets, log_z, expected = ctx.saved_tensors
        if upstream is None:
            upstream = torch.zeros_like(log_z)
        weight, bias = ctx.head
        scale, softcap, group = ctx.options
        with maybe_gather_lm_head_ctx(weight, bias):
            d_hidden = hidden.new_zeros(hidden.shape, dtype=torch.float32)
            d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
            d_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
            wait_for_sum = None
            for rows in _chunks(hidden, weight):
                logits = ctx.kept
                ctx.kept = None
                if logits is None:
                    logits = _logits(hidden, weight, bias, rows)
                d_logits = logit_gradients(logits, targets - rows.start, log_z, upstream, scale, softcap)
                if d_entropy is not None:
                    d_logits += _entropy_gradients(logits, log_z, log_z - expected, d_entropy, scale, softcap)
                _add_product(d_hidden, d_logits, weight[rows])
                is_last = rows.stop >= len(weight)
                if group is not None and is_last:  # the ranks' sum runs during the last product below
                    wait_for_sum = collectives.start_sum(d_hidden, group, None)
                if d_weight is not None:
                    torch.mm(d_logits.t(), hidden, out=d_weight[rows])
                if d_bias is not None:
                    d_bias[rows] = d_logits.sum(0)
                del logits, d_logits
        if wait_for_sum:
            d_hidden = wait_for_sum()
        return d_hidden.to(hidden.dtype), d_weight, d_bias, None, None, None, None, None
