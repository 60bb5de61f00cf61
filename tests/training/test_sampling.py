"""The sampler of the online trainers draws from the right distribution, and a row's tokens depend on its seed alone."""

import torch

from mnlaunch.training.mesh import Axis
from mnlaunch.training.sampling import RowSampler

ONE_RANK = Axis(1, 0, None)


def tokens(seeds, scores, positions=1):
    sampler = RowSampler(seeds, ONE_RANK, samples=True)
    return torch.stack([sampler(None, scores.expand(len(seeds), -1)).argmax(1) for _ in range(positions)], 1)


def test_tokens_follow_the_probabilities():
    probabilities = torch.tensor([0.5, 0.0, 0.3, 0.15, 0.05])
    drawn = tokens(range(200), probabilities.log() + 3, positions=100)
    shares = drawn.flatten().bincount(minlength=5) / drawn.numel()
    assert shares[1] == 0
    torch.testing.assert_close(shares, probabilities, atol=0.015, rtol=0)  # four standard deviations


def test_a_row_draws_the_same_in_any_batch():
    scores = torch.zeros(1000)
    together = tokens([5, 6, 7], scores, positions=8)
    assert together[2:].equal(tokens([7], scores, positions=8))
    assert len(together.unique()) > 20
