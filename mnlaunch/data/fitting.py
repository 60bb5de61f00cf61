"""Fits tokenized rows to max_length as TRL would, and counts what is cut, dropped and left to train on."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from datasets import Features, List, Value

from mnlaunch.data.formats import method_in
from mnlaunch.data.report import DataReport, RowFault
from mnlaunch.data.splits import Options
from mnlaunch.data.table import PAIR_COLUMNS, Row
from mnlaunch.data.tokenizing import IGNORED, RowTokenizer, Tokens, is_unlabelled
from mnlaunch.findings import Failure, Finding

_EXAMPLE_COLUMNS = ("input_ids", "labels")
_RAISE_MAX_LENGTH = "raise max_length; `mnlaunch data` shows the rows' lengths."


@dataclass(frozen=True)
class Fitting:
    """How rows are fitted to max_length: by cutting, or by packing.

    Attributes:
        max_length: The most tokens of a sequence, or None for no limit.
        keep_end: Whether a long row loses its start instead of its end.
        packing: TRL's packing strategy, or None if rows are not packed.
        drops_unlabelled: Whether TRL drops a row that has no token to train on.
        encoder_decoder: Whether the labels are a sequence of their own.
        pairs: Whether each row is a preference pair.
    """

    max_length: int | None
    keep_end: bool
    packing: str | None
    drops_unlabelled: bool
    encoder_decoder: bool
    pairs: bool

    @classmethod
    def of(cls, options: Options, packs: bool, encoder_decoder: bool) -> "Fitting":
        """From TRL's options. `packs` is its `packing` or its `eval_packing`, whichever holds for the split."""
        limit = options["max_length"]
        if limit is not None and limit < 1:
            raise Failure(Finding("invalid-value", f"max_length is {limit}.", "give a number of tokens, or null."))
        if encoder_decoder and (packs or options["padding_free"] or options["label_smoothing_factor"]):
            message = "An encoder-decoder trains on `prompt` and `completion` text, unpacked and unsmoothed."
            fix = "leave packing, padding_free and label_smoothing_factor off."
            raise Failure(Finding("data-invalid", message, fix))
        if packs and limit is None:
            raise Failure(Finding("contradiction", "packing is set, and max_length is null.", "set max_length."))
        cuts = limit is not None and not packs
        return cls(
            max_length=limit,
            keep_end=options["truncation_mode"] == "keep_end" and not packs,
            packing=options["packing_strategy"] if packs else None,
            drops_unlabelled=cuts or options.get("assistant_only_loss", False),
            encoder_decoder=encoder_decoder,
            pairs=method_in(options).row_form == "pair",
        )

    @property
    def features(self) -> Features:
        """The columns of the rows that `stored` gives."""
        columns = PAIR_COLUMNS if self.pairs else _EXAMPLE_COLUMNS
        return Features(dict.fromkeys(columns, List(Value("int32"))))

    def cut(self, tokens: Tokens) -> Tokens:
        """What will be trained of the row. Of the packing strategies, only bfd loses a long row's end."""
        if self.max_length is None or self.packing not in (None, "bfd"):
            return tokens
        rejected = self.cut(tokens.rejected) if tokens.rejected else None
        return Tokens(self._cut(tokens.input_ids), self._cut(tokens.labels), rejected=rejected)

    def _cut(self, ids: list[int]) -> list[int]:
        limit = self.max_length or len(ids)
        if self.encoder_decoder and len(ids) > limit:  # its tokenizer keeps the closing token
            return [*ids[: limit - 1], ids[-1]]
        return ids[-limit:] if self.keep_end else ids[:limit]

    def stored(self, full: Tokens, cut: Tokens) -> Row | None:
        """The row that goes to the trainer or the packer, or None if it is dropped.

        Exactly the rows that TRL keeps are kept, so that their order is TRL's.

        Args:
            full: The row's tokens.
            cut: What `cut` leaves of them.
        """
        if full.rejected:
            return self._stored_pair(full, full.rejected)
        tokens = full if self.packing else cut
        if not tokens.input_ids or (self.drops_unlabelled and is_unlabelled(tokens.labels)):
            return None
        return {"input_ids": tokens.input_ids, "labels": tokens.labels}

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
        """The fault of a row that loses all of its trained tokens."""
        what = f"max_length ({self.max_length}) leaves none of its trained tokens, so it is dropped"
        return RowFault("data-rows-dropped", "warning", what, _RAISE_MAX_LENGTH)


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
        cut = fitting.cut(full)
        stored = fitting.stored(full, cut)
        trained = fitting.trained_tokens(cut)
        is_cut = _size(cut) < _size(full) or len(cut.labels) < len(full.labels)
        is_lost = is_cut and not trained and fitting.trained_tokens(full) > 0

        for fault in full.faults:
            report.note(fault, [index])
        if is_lost:
            report.note(fitting.dropped_fault, [index])
        elif is_cut:
            report.note(fitting.cut_fault, [index])
            counts.rows_cut += 1
        if is_lost or stored is None:
            counts.rows_dropped += 1
        counts.rows += 1
        report.has_chats |= full.is_chat
        if full.input_ids:
            longest = max(len(sequence.input_ids) for sequence in full.sequences)
            report.lengths[longest] += 1

        digests += _digest(full, fitting)
        if stored:
            kept.append(stored)
            counts.tokens += _size(cut)
            counts.trained_tokens += trained
    counts.sequences = len(kept)
    return TokenizedChunk(pa.RecordBatch.from_pylist(kept, fitting.features.arrow_schema), bytes(digests), report)


def _size(tokens: Tokens) -> int:
    return sum(len(sequence.input_ids) for sequence in tokens.sequences)


def _digest(tokens: Tokens, fitting: Fitting) -> bytes:
    """A hash of the row's tokens. It is zero for a row that has none."""
    ids = tokens.input_ids
    if fitting.encoder_decoder:
        ids = ids + tokens.labels
    if tokens.rejected:
        ids = ids + tokens.rejected.input_ids
    if not ids:
        return bytes(8)
    return hashlib.blake2b(np.array(ids, np.int32), digest_size=8).digest()
