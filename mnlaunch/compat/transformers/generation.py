"""A logits processor that runs after temperature, top-k and top-p. `generate` would put a caller's before them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mnlaunch.compat.targets import Target

_GENERATION = "transformers.generation.utils:GenerationMixin"
_PROCESSORS = Target(f"{_GENERATION}._get_logits_processor", "generation_config")
Target(f"{_GENERATION}.generate", uses="_get_logits_processor")


@contextmanager
def with_last_processor(make: Callable[[bool], Callable[..., Any]]) -> Iterator[None]:
    """Inside, the first `generate` ends its processors with `make(do_sample)`, if it has one sequence a row."""
    stock = _PROCESSORS.get()

    def with_ours(model: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        _PROCESSORS.replace(stock)
        processors = stock(model, generation_config, *args, **kwargs)
        if (generation_config.num_beams or 1) == 1 and (generation_config.num_return_sequences or 1) == 1:
            processors.append(make(bool(generation_config.do_sample)))
        return processors

    _PROCESSORS.replace(with_ours)
    try:
        yield
    finally:
        _PROCESSORS.replace(stock)
