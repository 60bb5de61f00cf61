"""Reward functions for sft/smollm2-135m-grpo.yaml.

TRL calls each with the completions, and with every column of their rows by name. It adds up what they return.
"""

from typing import Any

Chat = list[dict[str, str]]


def names_the_capital(completions: list[Chat], capital: list[str], **_: Any) -> list[float]:
    """1 for an answer that has the row's `capital` in it, and else 0."""
    return [float(city in answer[0]["content"]) for answer, city in zip(completions, capital, strict=True)]


def brevity(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Takes a twentieth off for each token."""
    return [-len(ids) / 20 for ids in completion_ids]
