"""Accounts for what a standard row holds beside its form, so that nothing in it is ignored by accident.

A column outside the form must be empty, a copy of what is trained, or plainly metadata. This is checked as rows are
tokenized, and not as they are read, since a script may still map or filter them by those columns.
"""

import re
from functools import cached_property, lru_cache
from itertools import pairwise

from mnlaunch.data.cells import BadRow, as_text, check_size, parsed, plain_name, size_of, squeezed, texts_in, words_of
from mnlaunch.data.formats import TOKEN_COLUMNS, TOOL_COLUMNS, Form, Standardizer
from mnlaunch.data.marks import MARK_WORDS, check_marks
from mnlaunch.data.messages import ANSWERS, has_media
from mnlaunch.data.report import RowFault
from mnlaunch.data.table import Row


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A column is judged by the last word of its name, as in `question_id` or `gold_answer`.
_METADATA_WORDS = _words(
    """
    id idx index uid uuid key hash sha url uri link path file filename name title headline author creator owner
    source src origin provenance dataset subset split domain category topic subject tag type kind class task genre
    keyword difficulty level lang language locale country model generator version license date time timestamp at
    created updated score rating count length metadata meta info stat signal moderation role from speaker rejected
    """
)
_CONTENT_WORDS = _words(
    """
    text content system prompt instruction question query problem input context passage document history message
    conversation dialog dialogue persona choice option schema table tool function answer output response completion
    solution target reply chosen reasoning thinking thought cot rationale explanation summary translation sentence
    """
)
_MEDIA_WORDS = _words("image img picture audio speech wav video")
# Or by the first, as in `original_question`, for a text that the row was made from or that it is preferred to.
_SOURCE_WORDS = _words("original orig raw meta metadata rejected num n is has")
# Or for a measure of a text, as in `score_chosen`.
_MEASURE_WORDS = _words("score scores rating reward rank quality len length tokens count avg mean")
# These names hold a label in most data sets, and the input or the system text in some.
_TWO_WAY_WORDS = _words("source src task role info")
_LONG_TEXT = re.compile(r"(?:\b[^\W\d_]{1,30}[,.:']? ){7}|[\u0e00-\u0e7f\u3000-\u9fff\uff0c]{20}")
_SENTENCE = re.compile(r"(?:\S+ ){3,}\S+[.?!;]")
_METADATA_NAMES = ("tool_choice",)
_CHOICE_NAMES = ("a", "b", "c", "d", "e", "opa", "opb", "opc", "opd")  # of a multiple-choice question
_CONTENT_NAMES = ("code", "sql", *_CHOICE_NAMES)
_LABEL = re.compile(r"[!-~]*|(?=.{,48}$)(?:[ -~]|[À-ɏ])*(?<![.?!:])|\w{,8}")
_LABEL_WORDS = 4

# The columns that mark a whole row as one not to imitate, as KTO's `label` does.
_VERDICTS = ("label", "kto_tag", "desirable", "weight", "loss_weight", "train", "trainable")
_TEXT_VERDICTS = ("train", "trainable")  # a text's `label` is its class
_FALSE_VERDICTS = ("loss", "correct", "is_correct")  # a number in these is a loss, or the index of a choice
_ROW_WEIGHTS = ("weight", "loss_weight", "sample_weight", "loss_scale")
_UNWANTED = ("false", "0", "0.0", "-1", "bad", "undesirable", "rejected")

_FORM_COLUMNS = {
    "prompt and completion": ("prompt", "completion"),
    "messages": ("messages",),
    "preference text": ("prompt", "chosen", "rejected"),
    "preference messages": ("prompt", "chosen", "rejected"),
}
_LEAVE_OUT = (
    "to train without it, list the other columns under `columns` in an entry of `datasets`, "
    "or add data-column-unread to dataset_accept."
)


def account_for(form: Form, row: Row, standard: Standardizer) -> list[RowFault]:
    """Checks a standard row before it is tokenized.

    Args:
        form: The row's form.
        row: The row, with all its columns.
        standard: What has brought it into that form.

    Returns:
        An error for each column whose content would be lost, or that would not be obeyed.

    Raises:
        BadRow: The row is too large, is marked as not to be trained, or has media in a message.
    """
    if standard.is_of_first_rules:  # a resumed run keeps the rows that it was trained on
        return []
    if form == "input_ids":
        check_size(len(row["input_ids"]), " tokens")
        return _faults_beside_tokens(row)
    own = _FORM_COLUMNS.get(form, (standard.text_field,))
    ending = row[own[-1]]
    if isinstance(row[own[0]], list):
        _check_messages(row, own)
        own += TOOL_COLUMNS
    trained = _Trained([row.get(name) for name in own])
    check_size(trained.size, "B of text")

    faults = []
    for name, value in row.items():
        if value is None or name in own:
            continue
        if form in ("messages", "prompt and completion") or plain_name(name) in _TEXT_VERDICTS:
            _check_verdict(name, value)
        kind = _kind_of(name)
        if plain_name(name) == "source" and row.get("target") is not None:  # of a translation
            kind = "content"
        if kind == "metadata" and _is_input_under_a_labels_name(name, value):
            kind = "content"
        if _is_mask_or_weight(name, value):
            faults.append(_unapplied(name, "give the turns that are not to be trained `weight: 0`"))
        elif kind == "media" and parsed(value):
            what = f"its column {name:.80} names images, sound or video, and only text would be trained"
            fix = f"for images, rename it to images in an entry of `datasets`; or, {_LEAVE_OUT}"
            faults.append(RowFault("data-column-unread", "error", what, fix))
        elif kind != "metadata" and _is_lost(name, _texts_of(value, kind), trained, ending):
            what = f"its column {name:.80} has text that would not be trained, since the row is read as {form}"
            fix = f"put that text into {' or '.join(own[:2]).removesuffix(' or tools')}; or, {_LEAVE_OUT}"
            faults.append(RowFault("data-column-unread", "error", what, fix))
    return faults


def _is_lost(name: str, texts: list[str], trained: "_Trained", ending: object) -> bool:
    """Whether a column's texts would go untrained. `ending` is the row's last text, or its last list of messages.

    If the row ends on an open question, its answer is lost even where the question happens to contain that word.
    """
    if texts and plain_name(name) in ANSWERS and _is_open_question(ending):
        return not trained.equals(texts)
    return not trained.covers(texts)


def _is_open_question(ending: object) -> bool:
    if isinstance(ending, list):
        return bool(ending) and ending[-1]["role"] == "user"
    return isinstance(ending, str) and ending.rstrip().endswith((":", "?"))


def _faults_beside_tokens(row: Row) -> list[RowFault]:
    """A tokenized row's other columns are what the tokens were made of, unless they say how to train them."""
    faults = []
    for name, given in row.items():
        plain = plain_name(name)
        if plain in (*TOKEN_COLUMNS, "special_tokens_mask"):
            continue
        value = parsed(given)
        if plain == "loss_mask" and value == row.get("assistant_masks"):  # which it has become
            continue
        is_labels = plain == "label" and isinstance(value, list) and row.get("labels") is None
        if is_labels or _is_mask_or_weight(name, value):
            faults.append(_unapplied(name, "rename it to labels or assistant_masks in an entry of `datasets`"))
        elif plain == "position_ids" and _starts_again(value):
            faults.append(_unapplied(name, "give each sequence a row of its own, and set packing"))
    return faults


def _starts_again(positions: object) -> bool:
    """Whether the positions count up from 0 more than once, as those of packed sequences do."""
    return isinstance(positions, list) and sum(pair == (0, 1) for pair in pairwise(positions)) > 1


def _is_mask_or_weight(name: str, given: object) -> bool:
    """Whether the column masks or weighs a part of the row, or all of it. One of only ones changes nothing."""
    words = words_of(name)
    if MARK_WORDS.isdisjoint(words):
        return False
    value = parsed(given)
    if isinstance(value, list):
        return any(item != 1 for item in value)
    if words == ("mask",):  # NeMo's names a role
        return bool(value)
    if words == ("masked",):
        return str(value).strip().lower() in ("true", "1")
    is_weight = plain_name(name) in _ROW_WEIGHTS and isinstance(value, int | float | str)
    return is_weight and re.fullmatch(r"(?!1(\.0*)?$)-?[\d.]+", str(value).strip()) is not None


def _unapplied(name: str, fix: str) -> RowFault:
    what = f"its column {name:.80} seems to say how the row is to be trained, and would not be obeyed"
    return RowFault("data-column-unread", "error", what, f"{fix}; or, {_LEAVE_OUT}")


def _is_input_under_a_labels_name(name: str, value: object) -> bool:
    """Whether a column such as `task` or `source` holds whole sentences."""
    words = words_of(name)
    if not isinstance(value, str) or not words or words[0] in _SOURCE_WORDS:
        return False
    if words[-1] not in _TWO_WAY_WORDS or parsed(value) is not value:
        return False
    return bool(_LONG_TEXT.search(value) or _SENTENCE.fullmatch(value[-200:].strip()))


def _check_messages(row: Row, columns: tuple[str, ...]) -> None:
    for name in columns:
        for message in row[name]:
            if len(message) > 2:
                check_marks(message)
        if any(map(has_media, row[name])):
            fix = "remove that part. Images need a vision model and no stream; sound and video cannot be trained on."
            raise BadRow("a message has an image, sound or video among its parts, which would be lost", fix)


def _check_verdict(name: str, value: object) -> None:
    is_marked = plain_name(name) in _VERDICTS or (plain_name(name) in _FALSE_VERDICTS and str(value).lower() == "false")
    if is_marked and isinstance(value, str | int | float) and str(value).strip().lower() in _UNWANTED:
        fix = (
            "leave such rows out with dataset_skip_invalid, or learn from them with KTO in a `script`. "
            f"If {name} means something else, leave it out with `columns` in an entry of `datasets`."
        )
        raise BadRow(f"its {name} is {value}, which marks an answer that is not to be imitated", fix)


@lru_cache(maxsize=4096)
def _kind_of(name: str) -> str:
    """What a name says of its column: "metadata", "content", "media" or "unknown"."""
    words = words_of(name)
    if not words:
        return "unknown"
    if plain_name(name) in _CONTENT_NAMES:
        return "content"
    if len(words) > 1 and len(words[-1]) <= 2 and words[-1] not in _METADATA_WORDS:  # option_a, text_en
        words = words[:-1]
    first = {words[0], words[0].removesuffix("s")}
    last = {words[-1], words[-1].removesuffix("s"), re.sub("ies$", "y", words[-1])}
    if words[0] in _SOURCE_WORDS or words[0] in _MEASURE_WORDS or plain_name(name) in _METADATA_NAMES:
        return "metadata"
    if last & _MEDIA_WORDS or (first & _MEDIA_WORDS and last & {"url", "path", "file"}):
        return "media"
    if last & _METADATA_WORDS:
        return "metadata"
    return "content" if last & _CONTENT_WORDS else "unknown"


def _texts_of(value: object, kind: str) -> list[str]:
    """The texts in a column that would be a loss. Where its name does not promise content, a short label is none."""
    if kind == "content" and type(value) in (int, float) and value == value:  # not NaN
        return [as_text(value, "number")]
    value = parsed(value)
    keyed = list(texts_in(value))
    if kind == "content" and not keyed and isinstance(value, list | dict) and re.search(r"\d", str(value)):
        return [str(value)]  # numbers, such as the choices of a question
    texts = []
    for key, text in keyed:
        inner_kind = _kind_of(str(key))
        if inner_kind == "metadata" or not text.strip():
            continue
        if "content" in (kind, inner_kind) or not _is_label(text.strip()):
            texts.append(text)
    return texts


def _is_label(text: str) -> bool:
    """Whether it is an identifier, a few Latin words that are no sentence, or a short word in another script."""
    return bool(_LABEL.fullmatch(text)) and text.count(" ") < _LABEL_WORDS


class _Trained:
    """The texts of a row's own columns."""

    def __init__(self, values: list[object]) -> None:
        self._keyed = list(texts_in(values))
        self.size = sum(size_of(text) for _, text in self._keyed)

    @cached_property
    def _texts(self) -> set[str]:
        return {text for _, text in self._keyed}

    @cached_property
    def _joined(self) -> str:
        return squeezed(" ".join(text for _, text in self._keyed))

    def equals(self, texts: list[str]) -> bool:
        """Whether each of the texts is one of these."""
        return self._texts.issuperset(texts)

    def covers(self, texts: list[str]) -> bool:
        """Whether each of the texts is among these, or is a rendering of all of them."""
        for text in texts:
            if text in self._texts:
                continue
            copy = squeezed(text)
            if copy not in self._joined and not self._is_rendered_in(copy):
                return False
        return True

    def _is_rendered_in(self, text: str) -> bool:
        """Whether a text holds every turn. One turn alone is not enough: the rest of the text would be lost."""
        turns = [turn for key, turn in self._keyed if key in ("", "content") and turn.strip()]
        return len(turns) > 1 and all(squeezed(turn) in text for turn in turns)
