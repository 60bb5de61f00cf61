"""Makes the completions that an online trainer samples depend on the seed, the step and the row, and not on the layout.

The token is the argmax of the probabilities divided by exponential noise, which is a sample of them. Unlike a search in
their cumulative sum, it hardly ever changes with rounding. The noise is a hash of the row, the position and the token's
id, so it is the same on a CPU and on a GPU, whose generators differ.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mnlaunch.training.mesh import Axis

# Odd, and with no pattern in their bits.
_FIRST_FACTOR = 6364136223846793005
_SECOND_FACTOR = 2685821657736338717

ONLINE_TRAINERS = ("GRPOTrainer", "RLOOTrainer", "DistillationTrainer")


class RowSampler:
    """The last logits processor of one `generate`. It chooses each row's token, and rules out all others.

    Args:
        seeds: One for each row.
        tp: The ranks that must go on with the same tokens, even if their logits differ in the last bit.
        samples: Whether to sample. Otherwise it takes the likeliest token.
    """

    def __init__(self, seeds: Sequence[int], tp: Axis, samples: bool) -> None:
        self._seeds = seeds
        self._tp = tp
        self._samples = samples
        self._position = 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._samples:
            scores = scores - self._noise_like(scores).log()
        tokens = scores.argmax(-1, keepdim=True)
        if self._tp.size > 1:
            dist.broadcast(tokens, group=self._tp.group, group_src=0)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)

    def _noise_like(self, scores: Tensor) -> Tensor:
        if self._position == 0:
            self._row_keys = _mixed(torch.tensor(self._seeds, device=scores.device) + 1)[:, None]
            self._id_keys = _mixed(-1 - torch.arange(scores.shape[1], device=scores.device))
        self._position += 1
        bits = _mixed(_mixed(self._row_keys + self._position) ^ self._id_keys)
        uniform = ((bits >> 24) + 2**39).float().add_(0.5).mul_(2**-40)  # the 40 highest bits, between 0 and 1
        return uniform.clamp_(max=1 - 2**-24).neg_().log1p_().neg_()


def _mixed(numbers: Tensor) -> Tensor:
    """A hash of each 64-bit integer. Its arithmetic wraps around."""
    numbers = numbers * _FIRST_FACTOR
    numbers ^= numbers >> 32
    return numbers.mul_(_SECOND_FACTOR)


def sample_by_row() -> None:
    """Gives the online trainers of a plain Python process the sampling that they have in a rank."""
    from mnlaunch.compat.transformers.loop import trl_bases
    from mnlaunch.compat.transformers.trainer import substitute_classes

    def with_sampling(scripts_class: type) -> type:
        if trl_bases(scripts_class).keys().isdisjoint(ONLINE_TRAINERS):
            return scripts_class
        from mnlaunch.training.trainers.by_row import SamplesByRow  # only now, since it imports TRL

        return type(scripts_class.__name__, (SamplesByRow, scripts_class), {"__module__": scripts_class.__module__})

    substitute_classes(with_sampling)
