"""The marks by which a row says that one of its turns is not to be trained."""

from mnlaunch.data.cells import BadRow, plain_name, words_of
from mnlaunch.data.chat import Message

# The keys that mark a turn, each with the value that masks it.
MARKS = {
    **dict.fromkeys(("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), False),
    **dict.fromkeys(("loss", "train", "training", "trainable", "label"), False),
    **dict.fromkeys(("mask", "masked"), True),
}
# A key with one of these words is likely a mark, in a spelling that is not listed.
MARK_WORDS = frozenset(
    ("loss", "train", "trainable", "mask", "masks", "masked", "weight", "weights", "ignore", "skip", "learn")
)

_MARKS_OF_SPANS = ("train_detail", "training_detail")
_SWITCHES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def with_weight(given: Message) -> Message:
    """The message with `weight: 0` if one of its marks masks it, and with no other mark.

    Marks that make no sense stay, for `check_marks` to refuse. A run of an earlier release has ignored them.
    """
    try:
        masked = is_masked(given)
    except BadRow:
        return given
    message = {key: value for key, value in given.items() if not _is_mark(key, value)}
    if masked:
        message["weight"] = 0
    return message


def check_marks(message: Message) -> None:
    """Raises BadRow if a standard message has a mark that would not be obeyed."""
    is_masked(message)
    for key, value in message.items():
        if key != "weight" and _may_be_mark(key, value):
            reason = f"a message has the key {key:.40}, which may say that it is not to be trained"
            raise BadRow(reason, "remove that key, and give the turns that are not to be trained `weight: 0`.")


def _may_be_mark(key: object, value: object) -> bool:
    """Whether it is a mark in a spelling or a place that is not listed, such as `ignore` or `metadata.weight`."""
    words = words_of(str(key))
    if words in (("metadata",), ("meta",)) and isinstance(value, dict):
        return is_masked({name: item for name, item in value.items() if str(item).lower() in _SWITCHES})
    if words == ("label",):
        return value == 0
    is_switch = isinstance(value, int | float | list) or (isinstance(value, str) and value.lower() in _SWITCHES)
    return is_switch and not MARK_WORDS.isdisjoint(words)


def is_masked(marked: Message) -> bool:
    """Whether the marks on a message, or on a part of its content, say not to train it. Raises BadRow if unclear."""
    verdicts = set()
    for key, value in marked.items():
        name = plain_name(str(key))
        if name in _MARKS_OF_SPANS and value:
            raise BadRow(f"a message has {key}, and only whole turns can be masked", "mark the turn with `weight: 0`.")
        if not _is_mark(key, value) or value == "":
            continue
        switch = _SWITCHES.get(str(value).strip().lower())
        if switch is None:
            reason = f"a message has the {key} {value!r:.40}, and a turn is either trained or masked"
            raise BadRow(reason, "give 0 or 1, or false or true.")
        verdicts.add(switch == MARKS[name])
    if len(verdicts) > 1:
        raise BadRow("a message is marked both as trained and as masked", "keep one of its marks.")
    return True in verdicts


def _is_mark(key: object, value: object) -> bool:
    """A `label` is one only as true or false. Otherwise it is a class or a score."""
    name = plain_name(str(key))
    return name in MARKS and (name != "label" or isinstance(value, bool))
