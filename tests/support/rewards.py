"""A reward function that TRL's GRPO script imports by its name."""


def share_of_sevens(completions, **_):
    return [text.count("7") / max(len(text), 1) for text in completions]
