"""Token log-probabilities from a head that is split by vocabulary, without ever holding all the logits."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx
from trl.trainer.utils import maybe_gather_lm_head_ctx

from mnlaunch.compat.torch.distributed import all_gather_single
from mnlaunch.training.model.kernels.check import Comparison, tokens_for
from mnlaunch.training.model.kernels.compiler import kernel
from mnlaunch.training.model.tensor_parallel import collectives
from mnlaunch.training.model.tensor_parallel.splits import split_of

# Logits held at once. A CPU gains from staying near its cache, a GPU from fewer and larger products.
CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 26}
_VECTOR = 16  # a kernel loads logits in vectors only if it knows that a row is a whole number of them


class Scores(NamedTuple):
    """One number a token each, under TRL's names and in its order. Only `log_probs` has a gradient."""

    log_probs: Tensor
    entropy: Tensor
    log_sum_sq_probs: Tensor
    mean_logits: Tensor
    is_top1: Tensor


def token_scores(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Scores:
    """For [tokens, hidden] states. The logits are multiplied by `scale`, and then capped."""
    split, factors = split_of(weight), [_as_autocast(each) for each in (hidden, weight, bias)]
    if split is None:
        return Scores(*_Scores.apply(*factors, targets, scale, softcap, len(weight), None))
    mesh, vocabulary = weight.tp_mesh, sum(split.sizes)
    own_targets = targets - split.start(mesh.tp.rank)
    return Scores(*_Scores.apply(*factors, own_targets, scale, softcap, vocabulary, mesh.tp.group))


def _as_autocast(tensor: Tensor | None) -> Tensor | None:
    """The backward pass runs outside autocast, and needs its factors in the dtype of the logits that were kept."""
    if tensor is None or not torch.is_autocast_enabled(tensor.device.type):
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))


def comparisons(vocabulary: int, softcap: float | None, device: torch.device) -> list[Comparison]:
    """Of the kernels that a rank with this much of the vocabulary runs, each against its own code uncompiled."""
    tokens, width = tokens_for(device), 8 * tokens_for(device)
    targets = torch.arange(1, 1 + tokens, dtype=torch.int32, device=device) * 7
    log_z, upstream = (torch.linspace(low, 9, tokens, device=device) for low in (8, -9))

    def both(summarize: Callable[..., Tensor], gradients: Callable[..., Tensor], logits: Tensor) -> list[Tensor]:
        summary = summarize(logits, targets, 1.0, softcap)
        return [*summary, gradients(logits, targets, log_z, upstream, 1.0, softcap)]

    fused = partial(both, _summarize, _logit_gradients)
    eager = partial(both, _summarize.function, _logit_gradients.function)
    return [
        Comparison(f"fused loss in vectors of {vector}", fused, eager, [(tokens, width // vector, vector)], constants=1)
        for vector in ((_VECTOR, 1) if vocabulary % _VECTOR else (_VECTOR,))
    ]


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    """Stretches of this rank's vocabulary."""
    width = max(256, CHUNK_LOGITS.get(hidden.device.type, 1 << 22) // max(len(hidden), 1) // 256 * 256)
    return [slice(start, start + width) for start in range(0, len(weight), width)]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: slice) -> Tensor:
    """[tokens, vectors, logits in a vector]"""
    logits = hidden @ weight[rows].t() if bias is None else bias[rows].addmm(hidden, weight[rows].t())
    vector = 1 if logits.shape[1] % _VECTOR else _VECTOR
    return logits.unflatten(1, (logits.shape[1] // vector, vector))


def _capped(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    """A copy in fp32, which the kernels change in place: that saves memory where they are not compiled."""
    values = logits.flatten(1).to(torch.float32, copy=True)
    if scale != 1:
        values *= scale
    return values.div_(softcap).tanh_().mul_(softcap) if softcap else values


@kernel(2, 1)
def _summarize(logits: Tensor, targets: Tensor, scale: float, softcap: float | None) -> Tensor:
    """[7, tokens], as `_merge` names them. `targets` count from the chunk's first column, and may lie outside it."""
    values = _capped(logits, scale, softcap)
    columns = torch.arange(values.shape[1], device=values.device, dtype=torch.int32)
    target = torch.where(columns == targets[:, None], values, 0).sum(1)
    best_earlier = torch.where(columns < targets[:, None], values, -torch.inf).amax(1)
    best, total = values.amax(1), values.sum(1)
    mass = values.sub_(best[:, None]).exp()
    total_mass = mass.sum(1)
    expected = values.mul_(mass).sum(1) / total_mass + best
    log_z_squares = mass.mul_(mass).sum(1).log() + 2 * best
    return torch.stack([total_mass.log() + best, log_z_squares, expected, target, total, best, best_earlier])


@kernel(2, 1, 1, 1)
def _logit_gradients(
    logits: Tensor, targets: Tensor, log_z: Tensor, upstream: Tensor, scale: float, softcap: float | None
) -> Tensor:
    values = _capped(logits, scale, softcap)
    slope = 1 - (values / softcap).square() if softcap else None
    columns = torch.arange(values.shape[1], device=values.device, dtype=torch.int32)
    gradients = values.sub_(log_z[:, None]).exp_().neg_().add_(columns == targets[:, None])
    gradients *= scale * upstream[:, None]
    return (gradients if slope is None else gradients.mul_(slope)).to(logits.dtype)


def _merge(parts: Tensor) -> Tensor:
    """[parts of the vocabulary, 7, tokens] -> [7, tokens]"""
    log_z, log_z_squares, expected, target, total, best, best_earlier = parts.unbind(1)
    whole_log_z = log_z.logsumexp(0)
    expected = ((log_z - whole_log_z).exp() * expected).sum(0)
    sums, maxima = (target.sum(0), total.sum(0)), (best.amax(0), best_earlier.amax(0))
    return torch.stack([whole_log_z, log_z_squares.logsumexp(0), expected, *sums, *maxima])


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """In fp32 throughout. The target's chunk and the others nearly cancel, so rounding each would bias training."""
    if left.is_cuda and left.dtype != total.dtype:
        total += torch.mm(left, right, out_dtype=total.dtype)  # some builds' addmm refuses a `total` in fp32
    else:
        total.addmm_(left.float(), right.float())


class _Scores(torch.autograd.Function):
    """The first chunk's logits are kept for the backward pass, which computes the others again."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scale: float,
        softcap: float | None,
        vocabulary: int,
        group: dist.ProcessGroup | None,
    ) -> tuple[Tensor, ...]:
        targets, parts = targets.int(), []
        for rows in reversed(_chunks(hidden, weight)):
            ctx.kept = None  # frees the last chunk first
            ctx.kept = _logits(hidden, weight, bias, rows)
            parts.append(_summarize(ctx.kept, targets - rows.start, scale, softcap))
        merged = _merge(torch.stack(parts)) if len(parts) > 1 else parts[0]
        if group is not None:
            everyone = merged.new_empty(dist.get_world_size(group), *merged.shape)
            all_gather_single(everyone.view(-1), merged.view(-1), group=group)
            merged = _merge(everyone)
        log_z, log_z_squares, expected, target, total, best, best_earlier = merged
        ctx.save_for_backward(hidden, targets, log_z)
        ctx.head, ctx.options = (weight, bias), (scale, softcap, group)
        is_top1 = (target >= best) & (target > best_earlier)  # of equal logits, argmax takes the first
        metrics = (log_z - expected, log_z_squares - 2 * log_z, total / vocabulary, is_top1)
        ctx.mark_non_differentiable(*metrics)
        return target - log_z, *metrics

    @staticmethod
    def backward(ctx: FunctionCtx, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        hidden, targets, log_z = ctx.saved_tensors
        (weight, bias), (scale, softcap, group) = ctx.head, ctx.options
        with maybe_gather_lm_head_ctx(weight, bias):
            d_hidden, wait = hidden.new_zeros(hidden.shape, dtype=torch.float32), None
            d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
            d_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
            for rows in _chunks(hidden, weight):
                logits, ctx.kept = _logits(hidden, weight, bias, rows) if ctx.kept is None else ctx.kept, None
                d_logits = _logit_gradients(logits, targets - rows.start, log_z, upstream, scale, softcap)
                _add_product(d_hidden, d_logits, weight[rows])
                if group is not None and rows.stop >= len(weight):
                    wait = collectives.start_sum(d_hidden, group, None)
                if d_weight is not None:
                    torch.mm(d_logits.t(), hidden, out=d_weight[rows])
                if d_bias is not None:
                    d_bias[rows] = d_logits.sum(0)
                del logits, d_logits
        return (wait() if wait else d_hidden).to(hidden.dtype), d_weight, d_bias, None, None, None, None, None
