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


def test_neighbouring_rows_and_positions_are_independent():
    drawn = tokens(range(200), torch.zeros(4), positions=100)
    for first, second in ((drawn[1:], drawn[:-1]), (drawn[:, 1:], drawn[:, :-1])):
        shares = (4 * first + second).flatten().bincount() / first.numel()
        torch.testing.assert_close(shares, torch.full((16,), 1 / 16), atol=0.007, rtol=0)


def test_a_long_tail_gets_its_share():
    probabilities = torch.cat([torch.tensor([0.8]), torch.full((2000,), 1e-4)])
    drawn = tokens(range(100), probabilities.log(), positions=100)
    assert abs((drawn > 0).float().mean() - 0.2) < 0.016


def test_a_row_draws_the_same_in_any_batch():
    scores = torch.zeros(1000)
    together = tokens([5, 6, 7], scores, positions=8)
    assert together[2:].equal(tokens([7], scores, positions=8))
    assert len(together.unique()) > 20
