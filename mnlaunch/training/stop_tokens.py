"""The tokens at which a model that was trained with a chat template must stop generating."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mnlaunch.job.option_types import as_list

_REPLY = "This is the reply"
_QUESTION = "This is the next question"


def ends_of_turn(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The added tokens with which the chat template ends the assistant's turn. Most templates have one.

    The first special token after the reply is the last that an assistant-only loss teaches. A template may write more,
    such as the end of the text, and then its last token counts too, as it does for TRL.
    """
    if not tokenizer.chat_template:
        return []
    added = tokenizer.added_tokens_decoder
    chat = [("user", "Hello"), ("assistant", _REPLY)]
    ending = _tokens_after_reply(tokenizer, chat)
    if not ending:  # as in GLM's templates, where only the next turn's first token ends one
        ending = _tokens_after_reply(tokenizer, [*chat, ("user", _QUESTION)])[:1]
    special = [token for token in ending if token in added and added[token].special]
    last = [token for token in ending[-1:] if token in added]
    return list(dict.fromkeys([*special[:1], *last]))


def _tokens_after_reply(tokenizer: PreTrainedTokenizerBase, chat: list[tuple[str, str]]) -> list[int]:
    """What the template writes between the reply and the next text, without blank tokens."""
    forms: list[Callable[[str], object]] = [str, lambda text: [{"type": "text", "text": text}]]
    for content in forms:  # a multimodal template may take only a list of parts
        messages = [{"role": role, "content": content(text)} for role, text in chat]
        try:
            rendered = str(tokenizer.apply_chat_template(messages, tokenize=False))
        except Exception:  # a template is a program, and can raise anything
            continue
        _, reply, ending = rendered.rpartition(_REPLY)
        if reply:
            tokens = tokenizer.encode(ending.partition(_QUESTION)[0], add_special_tokens=False)
            return [token for token in tokens if tokenizer.decode([token]).strip()]
    return []


def stop_at_end_of_turn(model: PreTrainedModel, processor: Any) -> None:
    """Adds those tokens to a model's generation config. TRL adds one only if it sees chats, and not tokenized rows."""
    given = model.generation_config.eos_token_id
    stops = [] if given is None else list(as_list(given))
    missing = [token for token in ends_of_turn(getattr(processor, "tokenizer", processor)) if token not in stops]
    if missing:
        model.generation_config.eos_token_id = [*stops, *missing]
