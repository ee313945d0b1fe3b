"""What `explain()` says of a jitted function: its time, its costliest lines, and what to do."""

import html
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Self

from cmdbuf.inspect import printable, short_place
from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.jit.cache import Stats, Trace, TraceCache
from cmdbuf.jit.listing import launch_counts, listing
from cmdbuf.jit.loops.batches import Batch
from cmdbuf.jit.policy import Policy
from cmdbuf.jit.runtime.callers import OUTLINED_PARAMETER
from cmdbuf.jit.runtime.fragment import Fragment
from cmdbuf.jit.timing import READ, UPLOAD, WAIT, Cost, Part

_WIDTH, _LONGEST_TEXT, _LONGEST_PLACE = 100, 260, 28
_MOST_SUBJECTS, _MOST_LINES, _MOST_RETRACES = 3, 3, 2
_LEAST_SHARE = 0.05  # of a call's time, for a line to be worth naming


class Subject(NamedTuple):
    """A function, or the step of a loop."""

    name: str
    unit: str  # "call" or "step"
    stats: Stats
    cache: TraceCache
    policy: Policy


class Row(NamedTuple):
    """One line of an explanation. A row without a label is a heading."""

    label: str
    text: str


class Explanation(str):
    """The text of `explain()`, which a notebook shows as a table."""

    _rows: list[Row]
    _details: str

    @classmethod
    def of(cls, rows: list[Row], details: str = "") -> Self:
        rows = [
            Row(label, printable(textwrap.shorten(text, _LONGEST_TEXT))) for label, text in rows
        ]
        margin = 4 + max(len(each.label) for each in rows)
        lines = (
            textwrap.fill(
                text,
                _WIDTH,
                break_long_words=False,
                break_on_hyphens=False,
                initial_indent=f"  {label}".ljust(margin),
                subsequent_indent=" " * margin,
            )
            if label
            else text
            for label, text in rows
        )
        made = cls("\n".join([*lines, *filter(None, [details])]))
        made._rows, made._details = rows, details
        return made

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        left = 'style="text-align: left"'
        cells = (
            f"<th {left}>{label}</th><td {left}>{text}</td>"
            if label
            else f'<th colspan="2" {left}>{text}</th>'
            for label, text in (map(_as_html, row) for row in self._rows)
        )
        details = self._details and f"<pre>{html.escape(self._details)}</pre>"
        return f"<table>{''.join(f'<tr>{each}</tr>' for each in cells)}</table>{details}"


def _as_html(text: str) -> str:
    return re.sub("`([^`]*)`", r"<code>\1</code>", html.escape(text))


def explanation(subjects: list[Subject], *, verbose: bool) -> Explanation:
    """Return the explanation of a function, and of the loops that it is the body of."""
    loops = [loop for each in subjects for loop in _loops_of(each.cache)]
    busiest = sorted([*subjects[1:], *loops], key=lambda each: -each.stats.calls)
    shown = [subjects[0], *busiest][: None if verbose else _MOST_SUBJECTS]
    rows = [row for each in shown for row in _rows(each)]
    details = (line for each in subjects if verbose for line in listing(each.cache))
    return Explanation.of(rows, "\n".join(details))


def _loops_of(cache: TraceCache) -> Iterator[Subject]:
    for loop in list(cache.loops.values()):
        if loop.cache.has_launched is not False:
            yield Subject(
                f"Its loop at line {loop.line}", "step", loop.stats, loop.cache, loop.policy
            )
            yield from _loops_of(loop.cache)


def _rows(subject: Subject) -> Iterator[Row]:
    name, unit, stats, cache, policy = subject
    counts = ", ".join(
        map(_counted, (stats.calls, stats.replays, stats.traces), (unit, "replay", "trace"))
    )
    yield Row("", f"{name.rpartition('<locals>.')[2]}: {counts}")
    if cache.fallback:
        yield Row("Plain", f"It runs as plain Python: {cache.fallback}")
    elif policy.verdict and (
        policy.is_aside or stats.calls - stats.replays > stats.traces + stats.calls // 10
    ):
        yield Row("Plain", policy.verdict)
    if not cache.kept and not policy.timing.tracing:
        return
    costs, timing = policy.timing.costs(), policy.timing
    if not cache.has_long_loop and not cache.fallback:
        yield from _times(subject, costs)
    merging = f", and merging {_duration(timing.merging)}" if timing.merging else ""
    yield Row("Set-up", f"tracing took {_duration(timing.tracing)}{merging}")
    fragments = [each for trace in cache.kept for each in trace.fragments]
    if not cache.has_long_loop and cache.has_whole_call:
        yield from _launches(cache, fragments, unit)
        yield from _costly_lines(cache.latest_path(), costs, unit)
    yield from _retraces(cache.kept)


def _times(subject: Subject, costs: dict[Cost, float]) -> Iterator[Row]:
    plain, unit = subject.policy.timing.plain, subject.unit
    jitted = subject.policy.timing.jitted or sum(costs.values())
    if plain and jitted:
        ratio = (
            f"{plain / jitted:.1f} times faster"
            if plain >= jitted
            else f"{jitted / plain:.2f} times slower"
        )
        yield Row("Time", f"{_micros(plain)} a {unit} plain, {_micros(jitted)} jitted: {ratio}")
    elif jitted:
        yield Row("Time", f"{_micros(jitted)} a replayed {unit}. No plain one has been timed")
    else:
        reason = "it has strict=True" if subject.policy.is_strict else "too few replays were timed"
        yield Row("Time", f"not measured: {reason}")
    if costs:
        parts = {part: sum(s for cost, s in costs.items() if cost.part is part) for part in Part}
        yield Row("Of that", ", ".join(f"{part.value} {_micros(s)}" for part, s in parts.items()))


def _launches(cache: TraceCache, fragments: list[Fragment], unit: str) -> Iterator[Row]:
    """Yield the rows on the commands of the usual path, and on what keeps them apart."""
    batches = [each.batch for each in fragments if hasattr(each.batch, "segment")]
    batch = max(batches, key=lambda each: getattr(each, "steps", 0), default=None)
    segments = [batch.segment] if batch else cache.latest_segments()
    if not segments:
        return
    commands, left = map(sum, zip(*map(launch_counts, segments), strict=True))
    text = f"{commands} a {unit}" + f", merged to {left}" * (left < commands)
    if isinstance(batch, Batch):
        text += f". {batch.steps:,} steps in batches"
    elif reason := next((each.batch for each in fragments if isinstance(each.batch, str)), None):
        text += f". Each {unit} goes to the driver by itself, since {reason}"
    yield Row("Commands", text)
    reports = (
        e.runner and e.runner.merging.optimized and e.runner.merging.optimized.report
        for e in segments
    )
    unmerged = (f"{e.name}, since {e.reason}" for each in reports if each for e in each.unmerged)
    faults = (each.merge_fault for each in segments)
    if left > 1 and (fault := next(filter(None, [*faults, *unmerged]), None)):
        yield Row("Unmerged", fault)


def _costly_lines(fragments: list[Fragment], costs: dict[Cost, float], unit: str) -> Iterator[Row]:
    """Yield the lines that cost most. Without samples, yield the first of a path that cost any."""
    causes = (each.cost_of(op) for each in fragments for op in each.block.committed)
    by_line: defaultdict[SourceLine, dict[str, float]] = defaultdict(dict)
    for cost in dict.fromkeys([*costs, *filter(None, causes)]):
        if cost.cause and cost.line:
            own = by_line[cost.line]
            own[cost.cause] = own.get(cost.cause, 0) + costs.get(cost, 0)
    totals = {line: sum(each.values()) for line, each in by_line.items()}
    for line in sorted(totals, key=lambda each: -totals[each])[:_MOST_LINES]:
        if totals[line] >= _LEAST_SHARE * sum(costs.values()):
            seconds = f"{_micros(totals[line])}: " * bool(costs)
            yield Row(_place(line), seconds + _advice(by_line[line], unit))


def _advice(causes: dict[str, float], unit: str) -> str:
    """Return why a line takes time, and what to do about it."""
    calls = [
        each
        for each in sorted(causes, key=lambda e: -causes[e])
        if each not in (READ, UPLOAD, WAIT)
    ]
    if "print()" in calls and READ in causes:
        return (
            f"this `print` needs the device's result at every {unit} that has it. Print every 100th"
        )
    if calls and causes[calls[0]] >= causes.get(READ, 0):
        what, _, reason = calls[0].partition(", since ")
        if what.startswith("the loop at line"):
            return "this loop is run by itself, between the launches before and after it"
        if reason:
            return f"`{what}` is not traced, since {reason}. Change that, if it has launches"
        return f"`{what}` is left to Python, between two submissions. Do it less often"
    if READ in causes:
        remedy = (
            "Decorate the function that has the loop, or read less often"
            if unit == "call"
            else "Read less often"
        )
        return f"this read waits for all the work before it. {remedy}"
    if UPLOAD in causes:
        return (
            "this upload comes between two submissions. Keep the data on the device, if it can be"
        )
    return "this waits for the device. Leave it out, unless the host needs the result here"


def _retraces(traces: tuple[Trace, ...]) -> Iterator[Row]:
    """Yield a row for each of the guards that have most often called for a new trace."""
    by_guard: defaultdict[object, list[Trace]] = defaultdict(list)
    for trace in traces:
        if trace.cause and not trace.aborted:
            by_guard[trace.cause.subject or trace.cause.text, trace.cause.line].append(trace)
    for *others, trace in sorted(by_guard.values(), key=lambda each: -len(each))[:_MOST_RETRACES]:
        assert trace.cause is not None
        place = f", at {_place(trace.cause.line)}" if trace.cause.line else ""
        again = f". That guard has caused {len(others) + 1} traces" * bool(others)
        yield Row(f"Trace {trace.number}", f"{_change(trace)}{place}{again}")
    if (latest := traces[-1:]) and latest[0].aborted:
        yield Row(f"Trace {latest[0].number}", f"was given up: {latest[0].aborted}")


def _change(trace: Trace) -> str:
    """Return what the guard that failed had expected, and what it found."""
    assert trace.cause is not None
    head, expected = f"`{trace.cause.subject}` is ", trace.cause.text
    if not expected.startswith(head):
        return f"this no longer held: {expected}"
    guards = (each.text for fragment in trace.fragments[:1] for each in fragment.guards)
    others = (
        each.removeprefix(head) for each in guards if each.startswith(head) and each != expected
    )
    found = trace.found or next(others, "something else")
    found = "an equal but distinct object" if expected == head + found else found
    was = "" if expected == f"{head}the same" else f"was {expected.removeprefix(head)}, and "
    return f"`{trace.cause.subject.replace(OUTLINED_PARAMETER, '<item>')}` {was}is now {found}"


def _place(line: SourceLine) -> str:
    return printable(short_place(line))[-_LONGEST_PLACE:]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _micros(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f} us"


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms"
