"""How often a mixture takes each row of its data sets, by their `split`, `fraction` and `repeat`."""

import numpy as np

from mnlaunch.job.mixture import DataSource


def copies_of_rows(sources: list[DataSource], counts: list[int], seed: int | None) -> list[np.ndarray]:
    """For each data set, how many times the mixture has each of its rows.

    With fractions, the mixture is the largest that has them and takes no row more than its `repeat` times.

    Args:
        sources: The mixture's entries.
        counts: How many rows each has.
        seed: Chooses the rows where only some are needed. With None they are the first, as in TRL.
    """
    windows = [source.window(count) for source, count in zip(sources, counts, strict=True)]
    available = [len(window) * source.repeat for source, window in zip(sources, windows, strict=True)]
    copies = []
    for index, quota in enumerate(_quotas(sources, available)):
        window = windows[index]
        of_each_row = np.zeros(counts[index], np.uint16)
        if window:
            rounds, rest = divmod(quota, len(window))
            of_each_row[window.start : window.stop] = rounds
            of_each_row[window.start + _sample(len(window), rest, seed, index)] += 1
        copies.append(of_each_row)
    return copies


def _quotas(sources: list[DataSource], available: list[int]) -> list[int]:
    """How many rows the mixture takes of each data set."""
    if sources[0].fraction is None:
        return available
    fractions = [source.fraction or 0 for source in sources]
    weights = [fraction / sum(fractions) for fraction in fractions]
    total = min(rows / weight for rows, weight in zip(available, weights, strict=True) if weight)
    return [round(weight * total) for weight in weights]


def _sample(rows: int, count: int, seed: int | None, entry: int) -> np.ndarray:
    """`count` different indices below `rows`. Each entry gets a draw of its own."""
    if seed is None or not count:
        return np.arange(count)
    # Unlike NumPy's newer generators, RandomState gives the same numbers in every release, as a resume needs.
    return np.random.RandomState([seed % 2**32, entry]).permutation(rows)[:count]
