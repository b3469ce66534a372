"""Results as text. The widths are fixed, so that each line can be printed as soon as it is measured."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks.contenders import OURS
from benchmarks.footprint import Footprint
from benchmarks.race import Race
from benchmarks.summary import Summary
from benchmarks.target import Result, Verdict


def _line(case: str, mode: str, cells: Sequence[str], headings: Sequence[str], tail: str = "") -> str:
    aligned = (cell.rjust(max(len(heading), 7)) for cell, heading in zip(cells, headings, strict=True))
    return f"{case:42} {mode:11} {' '.join(aligned)}  {tail}".rstrip()


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def _megabytes(count: int | None) -> str:
    return _number(None if count is None else count / 1e6)


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


_RATES = ("lead", "ktoken/s", "GFLOP/s", "of peak", "peer's", "compile s", "peak MB")


def race_heading(columns: Sequence[str]) -> str:
    headings = [*columns, *_RATES]
    return _line("milliseconds", "", headings, headings, "fastest ways")


def race_line(race: Race, columns: Sequence[str]) -> str:
    ours, rival = race.best(OURS), race.best(*race.rivals)
    assert ours is not None
    cells = [
        *(_number(1e3 * best.seconds if best else None) for best in map(race.best, columns)),
        _ratio(race.lead),
        _number(race.tokens / race.seconds / 1e3),
        _number(race.flops / race.seconds / 1e9),
        f"{race.share_of_peak(race.seconds):.0%}",
        f"{race.share_of_peak(rival.seconds):.0%}" if rival else "-",
        # The first entry's, since later ones find its kernel already compiled.
        f"{max(race.times[0].first_call - race.times[0].seconds, 0):.2f}",
        _megabytes(ours.peak_bytes),
    ]
    ways = ours.variant + (f" | {rival.column}: {rival.variant}" if rival else "")
    return _line(race.case, race.mode, cells, [*columns, *_RATES], ways)


_FOOTPRINT = ("  contender", "first call s", "later ms", "peak MB")


def footprint_heading() -> str:
    return _line("each in a new process", "", _FOOTPRINT, _FOOTPRINT)


def footprint_line(footprint: Footprint) -> str:
    cells = [
        footprint.column,
        f"{footprint.first_call:.2f}",
        _number(1e3 * footprint.seconds),
        _megabytes(footprint.peak_bytes),
    ]
    return _line(footprint.case, footprint.mode, cells, _FOOTPRINT)


def summary_table(summaries: Sequence[Summary]) -> str:
    headings = ("cases", "lead", "worst", "over scan", "worst")
    lines = [_line("geometric-mean lead over the fastest peer", "", headings, headings, "worst case")]
    for row in summaries:
        ratios = map(_ratio, (row.lead, row.worst_lead, row.lead_over_scan, row.worst_over_scan))
        lines.append(_line(row.suite, row.mode, [str(len(row.leads)), *ratios], headings, row.worst_case))
    return "\n".join(lines)


_RESULT = ("     ms", "spread", "ktoken/s", "GFLOP/s", "peak MB", "compile s", "error", "lead")


def result_heading() -> str:
    return _line("", "contender", _RESULT, _RESULT, "way")


def result_line(result: Result) -> str:
    cells = [
        _number(1e3 * result.seconds),
        f"{(max(result.rounds) - min(result.rounds)) / result.seconds:.0%}",
        _number(result.tokens_per_second / 1e3),
        _number(result.flops_per_second / 1e9),
        _megabytes(result.peak_bytes),
        f"{result.compile_seconds:.1f}",
        f"{result.error:.0e}",
        _ratio(result.lead),
    ]
    return _line(result.case, result.column, cells, _RESULT, result.variant)


def verdict_table(verdicts: Sequence[Verdict]) -> str:
    headings = ("cases", "lead", "worst", "goal", "cases at it")
    lines = [_line("geometric-mean lead", "contender", headings, headings)]
    for row in verdicts:
        cells = [str(row.cases), *map(_ratio, (row.lead, row.worst_lead, row.goal)), str(row.cases_at_goal)]
        lines.append(_line(f"over {row.rival}, {row.precision}", row.column, cells, headings))
    return "\n".join(lines)
