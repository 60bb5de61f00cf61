"""Reads logs as streams, and keeps each distinct error once, with the ranks that reported it.

A log can have gigabytes. So it is read in blocks, only the lines that hold one of the catalogue's words are looked at,
and lines that differ only in their numbers are classified once.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise

from mnlaunch.explain.catalogue import Signature, catalogue
from mnlaunch.explain.events import LogEvent, LogPosition, refine
from mnlaunch.explain.ignored import Ignored
from mnlaunch.explain.lines import (
    CHAINED,
    CUT_OFF,
    FINISHED,
    IGNORED,
    MAX_LINE,
    RESTARTED,
    STARTED,
    UNKNOWN,
    VAGUE,
    VARYING,
    Match,
    matches_of,
)
from mnlaunch.explain.origin import SUMMARY_SPAN, Origin, stamp_near

MAX_UNKNOWN = 200  # distinct unknown errors that were raised, and as many that were only logged

_CONTEXT = 16 * MAX_LINE  # bytes around a line in which its traceback is sought; other ranks' lines can come between
_MAX_CACHED_BYTES = 8 << 20
_CACHE_ENTRY_BYTES = 200

_PROCESS_LOG = re.compile(r"\b(?:rank|launcher)-\d+\.log(?:\.gz)?$")
_ENDED_BY_SLURM = ("preempted", "node-failed", "time-limit")

_ESCAPES = re.compile(rb"\x1b\[[0-?]{0,40}[ -/]{0,4}[@-~]")
# A frame as Python, faulthandler, rich, IPython and torch's C++ print it.
_FRAME = re.compile(
    rb'\.py(?:["\xe2][\x80\x9d]{0,2}, line \d+,? in |:\d+ in \S{1,80} +\xe2\x94\x82'
    rb"|:\d+, in \S{1,80}\(| in \w{1,80}\(.{0,500}\)\n)"
)
_NATIVE_FRAME = re.compile(rb"frame #\d+: ")
# torch ends an NCCL error with this line, and gives NCCL's last warning on the next.
_LAST_ERROR = b"Last error:"
_BARE_LAST_ERROR = re.compile(_LAST_ERROR + rb"[ \t\r]*\n")
_LABEL = re.compile(rb"\[rank\d+\]: ?|^ *\d+: (?!.*\[rank)")
# In a line with one of these, a number is a status or a setting, and changes what the line means.
_MEANINGFUL_NUMBER = re.compile(
    rb"code|ignal|arallel|ARALLEL|Errno|Client Error|Server Error|Size\(|[Cc]onnect |Async thr|inconsistent"
)

_EventKey = tuple[int, str | bytes]  # the file's number, and the event's own key


@dataclass
class _OpenLog:
    """The log that is being read, and what its earlier blocks have left for the next."""

    number: int
    name: str
    origin: Origin  # what its name tells of who wrote it
    line: int = 1  # at which the current block starts
    offset: int = 0  # likewise
    tail: bytes = b""  # the end of the blocks before
    awaiting_reason: set[bytes] = field(default_factory=set)  # labels whose `Last error:` ended the block before
    ignored: Ignored = field(default_factory=Ignored)
    since_finish: set[LogEvent] = field(default_factory=set)  # the events since training last finished


class Scan:
    """The errors in one or more logs. Call `read` for each log, then look at `events`.

    Attributes:
        everyone: All the ranks whose label was seen, with or without an error.
    """

    def __init__(self) -> None:
        self.everyone = Origin()
        self._classifier = _Classifier()
        self._log = _OpenLog(0, "", Origin())
        self._finished_logs: set[int] = set()
        self._events: dict[_EventKey, LogEvent] = {}
        self._superseded: dict[_EventKey, LogEvent] = {}
        self._unknown_counts: Counter[bool] = Counter()  # by `raised`

    @property
    def finished(self) -> bool:
        """Whether some log shows the end of training, in its last attempt."""
        return bool(self._finished_logs)

    @property
    def events(self) -> list[LogEvent]:
        """Each file's events, without those whose clue never turned up."""
        clues = self._classifier.clues
        events = chain(self._superseded.values(), self._events.values())
        return [event for event in events if event.signature.needs is None or event.signature.needs in clues]

    def read(self, chunks: Iterable[bytes], name: str = "") -> None:
        """Add one log, given as UTF-8 in chunks of any size."""
        self._log = _OpenLog(self._log.number + 1, name, Origin.of_file(name))
        for block in _blocks(chunks):
            self._read_block(block)

    def _read_block(self, data: bytes) -> None:
        log = self._log
        if b"\x1b" in data:
            data = _ESCAPES.sub(b"", data)
        if log.awaiting_reason or _LAST_ERROR in data:
            data = self._with_nccl_reasons(data)
        flat = data.replace(b"\r", b"\n")  # a progress bar redraws its line
        self._read_lines(data, flat)
        if not self.finished and not self.events:
            self._record_stray_frame(data)
        self.everyone.add_labels(flat)
        log.line += data.count(b"\n")
        log.offset += len(data)
        log.tail = (log.tail + data[-_CONTEXT:])[-_CONTEXT:]

    def _read_lines(self, data: bytes, flat: bytes) -> None:
        spans = _candidate_lines(flat.lower())
        lines = [flat[start:end] for start, end in spans]
        clues = self._classifier.clues
        recorded: set[bytes] = set()
        for (start, _), line, (shape, matches) in zip(spans, lines, self._classifier.classify(lines), strict=True):
            if not matches:
                continue
            if self._consume_non_error(matches[0], line, self._log.offset + start):
                recorded.clear()
                continue
            if line[:5] == b"[rank":  # then the rest of the line cannot name another rank, so a repeat adds nothing
                rank_and_shape = line[:16] + shape
                if rank_and_shape in recorded:
                    continue
                recorded.add(rank_and_shape)
            for match in matches:
                if match.signature.unless not in clues:
                    self._record(match, line, data, start)

    def _consume_non_error(self, match: Match, line: bytes, offset: int) -> bool:
        """Act on a line that marks a stage of the run, or belongs to an ignored exception. False for any other."""
        log = self._log
        if match.signature is FINISHED:
            self._finished_logs.add(log.number)
            while log.since_finish:
                log.since_finish.pop().survived = True
        elif match.signature in (STARTED, RESTARTED):
            self._begin_attempt(match.signature)
        elif match.signature is IGNORED:
            log.ignored.heading(line, offset)
        elif match.signature is CHAINED:
            log.ignored.chained(line, offset)
        else:
            in_traceback = match.exception or match.signature in (CUT_OFF, VAGUE)
            return in_traceback and log.ignored.covers(line, offset, match.exception)
        return True

    def _begin_attempt(self, mark: Signature) -> None:
        """Set this log's errors aside, unless the mark only shows that several ranks' or nodes' logs were joined."""
        log = self._log
        own = {key: event for key, event in self._events.items() if event.position.file_number == log.number}
        if mark is STARTED:
            is_new_attempt = bool(_PROCESS_LOG.search(log.name))
        else:
            is_new_attempt = any(map(_ends_an_attempt, own.values()))
        if not is_new_attempt:
            return
        self._finished_logs.discard(log.number)
        for key, event in own.items():
            event.superseded = True
            self._superseded[key] = self._events.pop(key)

    def _with_nccl_reasons(self, data: bytes) -> bytes:
        """Repeat `Last error:` before the reason, which is the next line that has the same rank's label."""
        searches = [(label, 0) for label in self._log.awaiting_reason]
        for bare in _BARE_LAST_ERROR.finditer(data):
            before = data[max(0, bare.start() - 200) : bare.start()]
            labelled = _LABEL.search(re.split(rb"[\r\n]", before)[-1])
            label = labelled[0].strip() if labelled else b""
            searches.append((label, bare.end()))

        self._log.awaiting_reason = set()
        reason_starts = set()
        for label, start in searches:
            found = data.find(label, start, start + _CONTEXT)
            if 0 <= found < len(data):
                reason_starts.add(found + len(label))
            elif len(data) - start < _CONTEXT:
                self._log.awaiting_reason.add(label)
        edges = [0, *sorted(reason_starts), len(data)]
        return (b" " + _LAST_ERROR + b" ").join(data[start:end] for start, end in pairwise(edges))

    def _record_stray_frame(self, data: bytes) -> None:
        """Look for a frame with no heading and no exception. That is worth it only while nothing else has failed."""
        for frame in chain(_FRAME.finditer(data), _NATIVE_FRAME.finditer(data)):
            if not self._log.ignored.near(self._log.offset + frame.start()):
                start = max(data.rfind(b"\n", 0, frame.start()) + 1, frame.start() - MAX_LINE // 2)
                line = data[start : start + MAX_LINE].partition(b"\n")[0]
                self._record(Match(CUT_OFF, "frame", raised=False), line, data, start)
                return

    def _record(self, match: Match, line: bytes, data: bytes, start: int) -> None:
        """Count `line`, which lies at `start` in the block `data`, as one more occurrence of its error."""
        log = self._log
        key = (log.number, match.key)
        event = self._events.get(key)
        if event is None:
            if match.signature is UNKNOWN:
                if self._unknown_counts[match.raised] >= MAX_UNKNOWN:
                    return
                self._unknown_counts[match.raised] += 1
            event = self._events[key] = self._new_event(match, line, data, start)
        event.raised |= match.raised
        event.exception |= match.exception
        event.survived = False
        log.since_finish.add(event)
        if start < SUMMARY_SPAN:  # what stands above this line may have come in the previous block
            data = log.tail[-SUMMARY_SPAN:] + data[:start]
            start = len(data)
        if not event.origin.add_line(line, data, start):
            event.origin.update(log.origin)

    def _new_event(self, match: Match, line: bytes, data: bytes, start: int) -> LogEvent:
        log = self._log
        event = LogEvent(
            signature=match.signature,
            key=match.key,
            text=line.decode(errors="replace").strip(),
            file=log.name,
            line=log.line + data.count(b"\n", 0, start),
            position=LogPosition(log.number, log.offset + start),
            stamp=stamp_near(data, start),
            raised=match.raised,
        )
        above = (log.tail + data[max(0, start - _CONTEXT) : start])[-_CONTEXT:]
        below = data[start + len(line) : start + _CONTEXT]
        refine(event, line, above, below)
        return event


class _Classifier:
    """Says what lines mean, and remembers that by their shape: the line without its numbers.

    Attributes:
        clues: The names of the catalogue's clues that some line has shown.
    """

    def __init__(self) -> None:
        self.clues: set[str] = set()
        self._cache: dict[bytes, tuple[Match, ...]] = {}
        self._cached_bytes = 0

    def classify(self, lines: list[bytes]) -> Iterator[tuple[bytes, tuple[Match, ...]]]:
        """Yield each line's shape and matches. It is lazy, so that `clues` holds only what has come so far."""
        cache = self._cache
        narrowed = None
        for index, line in enumerate(lines):
            shape = line.translate(None, VARYING)
            if shape not in cache and _MEANINGFUL_NUMBER.search(line):
                shape = line
            if shape not in cache:
                if self._cached_bytes > _MAX_CACHED_BYTES:
                    cache.clear()
                    self._cached_bytes = 0
                if narrowed is None:
                    narrowed = catalogue().narrowed(b"\n".join(lines[index:]).decode(errors="replace").lower())
                text = line.decode(errors="replace").strip()
                lowered = text.lower()
                self.clues.update([name for name, pattern in narrowed.clues.items() if pattern.search(lowered)])
                cache[shape] = matches_of(text, lowered, narrowed)
                self._cached_bytes += len(shape) + _CACHE_ENTRY_BYTES
            yield shape, cache[shape]


def _ends_an_attempt(event: LogEvent) -> bool:
    is_own_verdict = not event.text
    return is_own_verdict or event.signature.code in _ENDED_BY_SLURM


def _blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, cut at line ends. A line with no end in sight is cut anyway, into blocks that overlap."""
    rest = b""
    for chunk, following in pairwise(chain(filter(None, chunks), [b""])):
        data = rest + chunk
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if not following:  # a last line with no line end stays with the line that it may continue
            rest = data
        elif len(data) - end > _CONTEXT:
            yield data
            rest = data[-MAX_LINE:]
        else:
            yield data[:end]
            rest = data[end:]
    yield rest


def _candidate_lines(lowered: bytes) -> list[tuple[int, int]]:
    """Where the lines that hold one of the catalogue's words begin and end. No other line is looked at."""
    ends: dict[int, int] = {}  # by start
    find = lowered.find
    rfind = lowered.rfind
    for word in catalogue().words:
        at = find(word)
        while at >= 0:
            earliest = max(0, at - MAX_LINE // 2)
            latest = at + MAX_LINE // 2
            start = rfind(b"\n", earliest, at) + 1 or earliest
            end = find(b"\n", at, latest)
            if end < 0:
                end = latest
            ends.setdefault(start, end)
            at = find(word, end)
    return sorted(ends.items())
