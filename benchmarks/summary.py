"""Leads, gathered by suite and mode."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.race import Race


class Summary(NamedTuple):
    """`lead` and `lead_over_scan` are geometric means; `leads` has each case's own."""

    suite: str
    mode: str
    lead: float
    worst_lead: float
    worst_case: str
    lead_over_scan: float | None
    worst_over_scan: float | None
    leads: list[float]


def summarise(races: Sequence[Race]) -> list[Summary]:
    groups: dict[tuple[str, str], list[tuple[float, Race]]] = {}
    for race in races:
        if race.lead is not None:
            groups.setdefault((race.suite, race.mode), []).append((race.lead, race))
    summaries = []
    for (suite, mode), group in groups.items():
        leads = [lead for lead, _ in group]
        worst_lead, worst = min(group, key=lambda pair: pair[0])
        over_scan = [lead for _, race in group if (lead := race.lead_over("scan"))]
        scan = statistics.geometric_mean(over_scan) if over_scan else None, min(over_scan, default=None)
        summaries.append(Summary(suite, mode, statistics.geometric_mean(leads), worst_lead, worst.case, *scan, leads))
    return summaries
