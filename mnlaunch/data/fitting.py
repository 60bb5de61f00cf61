"""Fits tokenized rows to max_length and the model's context, and counts what is cut, dropped and left."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from datasets import Features, List, Value
from transformers import PreTrainedConfig

from mnlaunch.artifacts import row_rules
from mnlaunch.data.context import Context, context_of
from mnlaunch.data.formats import method_in
from mnlaunch.data.report import DataReport, RowFault
from mnlaunch.data.splits import Options
from mnlaunch.data.table import IMAGE_CHECKSUMS, IMAGE_SOURCES, PAIR_COLUMNS, Row
from mnlaunch.data.tokenizing import IGNORED, RowTokenizer, Tokens, is_unlabelled
from mnlaunch.findings import Failure, Finding

_EXAMPLE_COLUMNS = ("input_ids", "labels")
_IMAGE_FEATURES = {
    IMAGE_SOURCES: List({"file": Value("string"), "content": Value("large_binary")}),
    IMAGE_CHECKSUMS: List(Value("int64")),
}
_RAISE_MAX_LENGTH = "raise max_length; `mnlaunch data` shows the rows' lengths."

# Without max_length, a pack is as long as the longest row, within these bounds. Longer plain text is split.
SHORTEST_PACK = 1024
LONGEST_PACK_OF_TEXT = 8192


class Fitted(NamedTuple):
    """What becomes of one row.

    Attributes:
        kept: The tokens that will be trained on. It has none if the row is left out for its length.
        stored: The row that goes to the trainer or the packer, or None if it is dropped.
        faults: What is wrong with its length.
    """

    kept: Tokens
    stored: Row | None
    faults: list[RowFault]


@dataclass(frozen=True)
class Fitting:
    """How rows are fitted to max_length: by cutting, dropping or packing.

    Attributes:
        max_length: The most tokens of a sequence, or None if the job sets no limit.
        context: The model's, or None if rows are not checked against it.
        overlong: What happens to a row that is longer than max_length: "cut", "drop" or "error".
        keep_end: Whether a long row loses its start instead of its end.
        packing: TRL's packing strategy, or None if rows are not packed.
        splits: Which long rows the packer spreads over several packs: "all", "text" or "none".
        drops_unlabelled: Whether a row that has no token to train on is dropped.
        encoder_decoder: Whether the labels are a sequence of their own.
        pairs: Whether each row is a preference pair.
        images: Whether some rows have images.
    """

    max_length: int | None
    context: Context | None
    overlong: str
    keep_end: bool
    packing: str | None
    splits: str
    drops_unlabelled: bool
    encoder_decoder: bool
    pairs: bool
    images: bool = False

    @classmethod
    def of(cls, options: Options, packs: bool, config: PreTrainedConfig) -> "Fitting":
        """From TRL's options. `packs` is its `packing` or its `eval_packing`, whichever holds for the split."""
        limit = options["max_length"]
        if limit is not None and limit < 1:
            raise Failure(Finding("invalid-value", f"max_length is {limit}.", "give a number of tokens, or null."))
        if config.is_encoder_decoder and (packs or options["padding_free"] or options["label_smoothing_factor"]):
            message = "An encoder-decoder trains on `prompt` and `completion` text, unpacked and unsmoothed."
            fix = "leave packing, padding_free and label_smoothing_factor off."
            raise Failure(Finding("data-invalid", message, fix))

        first_rules = row_rules.are_first(options)
        overlong = options.get("dataset_overlong")
        packing = options["packing_strategy"] if packs else None
        if packing is None or (overlong and limit):
            splits = "none"
        elif packing != "bfd":
            splits = "all"
        else:
            splits = "none" if first_rules else "text"
        # TRL drops such rows where it cuts. Under the first rules, the rows must be exactly those that it keeps.
        drops_unlabelled = not packs and (limit is not None or not first_rules)
        return cls(
            max_length=limit,
            context=None if first_rules else context_of(config),
            overlong=overlong or "cut",
            keep_end=options["truncation_mode"] == "keep_end" and not packs,
            packing=packing,
            splits=splits,
            drops_unlabelled=drops_unlabelled or options.get("assistant_only_loss", False),
            encoder_decoder=config.is_encoder_decoder,
            pairs=method_in(options).row_form == "pair",
        )

    @property
    def features(self) -> Features:
        """The columns of the rows that `fit` stores."""
        columns = PAIR_COLUMNS if self.pairs else _EXAMPLE_COLUMNS
        tokens = dict.fromkeys(columns, List(Value("int32")))
        return Features(tokens | _IMAGE_FEATURES if self.images else tokens)

    @property
    def packer(self) -> str | None:
        """The strategy for TRL's `pack_dataset`. Rows that may not be split have been cut to fit before."""
        return "bfd_split" if self.packing == "bfd" else self.packing

    def pack_length(self, longest: int) -> int:
        """The tokens of a full pack. `longest` is the greatest `needed_length` of the split's rows."""
        if self.max_length:
            return self.max_length
        length = max(longest, SHORTEST_PACK)
        return min(length, self.context.length) if self.context else length

    def needed_length(self, kept: Tokens) -> int:
        """The length of the longest sequence that a row's kept tokens call for."""
        length = _length(kept)
        if not self.may_split(kept):
            return length
        return min(length, self.max_length or self.pack_length(LONGEST_PACK_OF_TEXT))

    def may_split(self, tokens: Tokens) -> bool:
        return self.splits == "all" or (self.splits == "text" and tokens.is_text)

    def fit(self, full: Tokens) -> Fitted:
        """Fits one row."""
        is_overlong = self._is_overlong(full)
        if is_overlong and self.overlong != "cut":
            fault = self.dropped_fault if self.overlong == "drop" else self._overlong_fault
            return Fitted(Tokens([], []), None, [fault])

        kept = self.cut(full)
        faults = []
        if is_overlong:
            is_lost = not self.trained_tokens(kept) and self.trained_tokens(full) > 0
            faults.append(self.dropped_fault if is_lost else self.cut_fault)
        if self.context and self.needed_length(kept) > self.context.length:
            faults.append(self._context_fault(self.context, full.is_text))
        return Fitted(kept, self._stored(full, kept), faults)

    def _is_overlong(self, tokens: Tokens) -> bool:
        return self.max_length is not None and _length(tokens) > self.max_length and not self.may_split(tokens)

    def cut(self, tokens: Tokens) -> Tokens:
        """The row, cut to max_length unless the packer splits it."""
        if not self._is_overlong(tokens):
            return tokens
        if tokens.images:
            return _cut_between_images(tokens, self.max_length or len(tokens.input_ids))
        rejected = self.cut(tokens.rejected) if tokens.rejected else None
        return Tokens(self._cut(tokens.input_ids), self._cut(tokens.labels), rejected=rejected)

    def _cut(self, ids: list[int]) -> list[int]:
        limit = self.max_length or len(ids)
        if self.encoder_decoder and len(ids) > limit:  # its tokenizer keeps the closing token
            return [*ids[: limit - 1], ids[-1]]
        return ids[-limit:] if self.keep_end else ids[:limit]

    def _stored(self, full: Tokens, kept: Tokens) -> Row | None:
        """The rows that TRL keeps are kept, so that their order is TRL's. It judges a packed row before cutting it."""
        if full.rejected:
            return self._stored_pair(full, full.rejected)
        judged = full if self.packing else kept
        if not kept.input_ids or (self.drops_unlabelled and is_unlabelled(judged.labels)):
            return None
        row: Row = {"input_ids": kept.input_ids, "labels": kept.labels}
        if self.images:
            row[IMAGE_SOURCES] = [image.source._asdict() for image in kept.images]
            row[IMAGE_CHECKSUMS] = [image.checksum for image in kept.images]
        return row

    def _stored_pair(self, chosen: Tokens, rejected: Tokens) -> Row | None:
        """A pair is stored uncut, since TRL's collator cuts it. It is dropped if its prompt fills max_length."""
        prompt_length = chosen.labels.count(IGNORED)
        if self.max_length is not None and prompt_length >= self.max_length and not self.keep_end:
            return None
        prompt = chosen.input_ids[:prompt_length]
        answers = chosen.input_ids[prompt_length:], rejected.input_ids[prompt_length:]
        return dict(zip(PAIR_COLUMNS, (prompt, *answers), strict=True))

    def trained_tokens(self, tokens: Tokens) -> int:
        """How many tokens of a row count in the loss. A decoder has nothing to predict its first token from."""
        count = 0
        for sequence in tokens.sequences:
            labels = sequence.labels if self.encoder_decoder else sequence.labels[1:]
            count += len(labels) - labels.count(IGNORED)
        return count

    @property
    def cut_fault(self) -> RowFault:
        """The fault of a row that loses some of its tokens."""
        side = "start" if self.keep_end else "end"
        what = f"max_length ({self.max_length}) cuts off its {side}"
        return RowFault("data-rows-cut", "warning", what, _RAISE_MAX_LENGTH)

    @property
    def dropped_fault(self) -> RowFault:
        """The fault of a row that is dropped for its length."""
        what = f"max_length ({self.max_length}) leaves none of its trained tokens, so it is dropped"
        if self.overlong == "drop":
            what = f"it is longer than max_length ({self.max_length}), so it is dropped"
        return RowFault("data-rows-dropped", "warning", what, _RAISE_MAX_LENGTH)

    @property
    def _overlong_fault(self) -> RowFault:
        what = f"it is longer than max_length ({self.max_length}), and dataset_overlong is error"
        return RowFault("data-too-long", "error", what, f"set dataset_overlong to cut or drop, or {_RAISE_MAX_LENGTH}")

    def _context_fault(self, context: Context, is_text: bool) -> RowFault:
        """A job may train past the context by setting max_length, if the model can run that."""
        what = f"it is longer than the model's context of {context.length:,} tokens"
        fix = (
            f"set max_length to {context.length} or less, to cut such rows; with dataset_overlong: drop, to drop them."
        )
        if is_text and not self.packing:
            fix = f"set packing, which splits plain text and keeps all of it; or {fix}"
        is_chosen = self.max_length is not None and not context.is_table
        return RowFault("data-too-long", "warning" if is_chosen else "error", what, fix)


def _cut_between_images(tokens: Tokens, limit: int) -> Tokens:
    """The row's first tokens. An image that `limit` would cut through is left out, with all that follows it."""
    kept = [image for image in tokens.images if image.span.stop <= limit]
    end = min([limit, *(image.span.start for image in tokens.images[len(kept) :])])
    return Tokens(tokens.input_ids[:end], tokens.labels[:end], images=kept)


@dataclass(frozen=True)
class TokenizedChunk:
    """Some consecutive rows of a split, tokenized and fitted.

    Attributes:
        batch: The rows that are kept.
        digests: Eight bytes for each row, kept or not, by which a row that two splits share is found.
        report: The rows' counts and faults.
    """

    batch: pa.RecordBatch
    digests: bytes
    report: DataReport


def tokenize_rows(rows: Iterable[Row], first: int, tokenize: RowTokenizer, fitting: Fitting) -> TokenizedChunk:
    """Tokenizes and fits consecutive rows. `first` is the index of the first one in its split."""
    report = DataReport()
    counts = report.counts
    digests = bytearray()
    kept = []
    for index, row in enumerate(rows, first):
        full = tokenize(row)
        fitted = fitting.fit(full)
        for fault in (*full.faults, *fitted.faults):
            report.note(fault, [index])
        is_lost = fitting.dropped_fault in fitted.faults
        if fitting.cut_fault in fitted.faults:
            counts.rows_cut += 1
        if is_lost or fitted.stored is None:
            counts.rows_dropped += 1
        counts.tokens_lost += _size(full, fitting)
        if not is_lost:
            counts.tokens_lost -= _size(fitted.kept, fitting)
        counts.rows += 1
        report.has_chats |= full.is_chat
        if full.input_ids:
            report.lengths[_length(full)] += 1

        digests += _digest(full, fitting)
        if fitted.stored:
            kept.append(fitted.stored)
            counts.tokens += sum(len(sequence.input_ids) for sequence in fitted.kept.sequences)
            counts.trained_tokens += fitting.trained_tokens(fitted.kept)
            image_tokens = sum(len(image.span) for image in fitted.kept.images)
            counts.images += len(fitted.kept.images)
            counts.image_tokens += image_tokens
            report.most_image_tokens = max(report.most_image_tokens, image_tokens)
            report.longest_sequence = max(report.longest_sequence, fitting.needed_length(fitted.kept))
            report.has_unsplittable_rows |= not fitting.may_split(full)
    counts.sequences = len(kept)
    return TokenizedChunk(pa.RecordBatch.from_pylist(kept, fitting.features.arrow_schema), bytes(digests), report)


def _size(tokens: Tokens, fitting: Fitting) -> int:
    """All tokens of a row: of both sequences of a pair, and of an encoder-decoder's target too."""
    if fitting.encoder_decoder:
        return len(tokens.input_ids) + len(tokens.labels)
    return sum(len(sequence.input_ids) for sequence in tokens.sequences)


def _length(tokens: Tokens) -> int:
    """The tokens of a row's longest sequence."""
    return max(max(len(sequence.input_ids), len(sequence.labels)) for sequence in tokens.sequences)


def _digest(tokens: Tokens, fitting: Fitting) -> bytes:
    """A hash of the row's tokens and images. It is zero for a row that has none."""
    ids = tokens.input_ids
    if fitting.encoder_decoder:
        ids = ids + tokens.labels
    if tokens.rejected:
        ids = ids + tokens.rejected.input_ids
    if not ids:
        return bytes(8)
    digest = hashlib.blake2b(np.array(ids, np.int32), digest_size=8)
    for image in tokens.images:
        digest.update(image.checksum.to_bytes(8))
    return digest.digest()
