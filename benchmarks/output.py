"""Writing a run to disk."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import summary, target
from benchmarks.footprint import Footprint
from benchmarks.race import Race


def save(folder: Path, run: dict[str, Any], races: Sequence[Race], footprints: Sequence[Footprint]) -> list[Path]:
    summaries = summary.summarise(races)
    record = run | {
        "summary": [row._asdict() for row in summaries],
        "races": [dataclasses.asdict(race) | _rates(race) for race in races],
        "footprints": [dataclasses.asdict(footprint) for footprint in footprints],
    }
    return _write(folder / "results.json", record, "draw", summaries)


def save_target(folder: Path, run: dict[str, Any], outcome: target.Outcome) -> list[Path]:
    verdicts = [row._asdict() for row in target.verdicts(outcome.results)]
    record = run | {"dtype": "each case's precision", "verdicts": verdicts} | dataclasses.asdict(outcome)
    return _write(folder / "target.json", record, "draw_times", outcome.results)


def _write(numbers: Path, record: dict[str, Any], drawing: str, rows: Sequence[Any]) -> list[Path]:
    """Writes the numbers, and beside them a chart if there are `rows` to show and matplotlib to draw them."""
    numbers.parent.mkdir(parents=True, exist_ok=True)
    draft, picture = numbers.with_suffix(".part"), numbers.with_suffix(".png")
    draft.write_text(json.dumps(record, indent=1) + "\n")
    draft.replace(numbers)  # a run that is killed meanwhile keeps what it wrote before
    picture.unlink(missing_ok=True)  # an earlier chart would not match these numbers
    if not rows or importlib.util.find_spec("matplotlib") is None:
        return [numbers]
    getattr(importlib.import_module("benchmarks.chart"), drawing)(rows, caption(record), picture)
    return [numbers, picture]


def caption(run: dict[str, Any]) -> str:
    machine = run["machine"]
    cores = f", {machine['cores']} cores" if machine["platform"] == "cpu" else ""
    return f"{machine['device']}{cores}, {run['dtype']}; peers: {', '.join(run['peers']) or 'none'}"


def _rates(race: Race) -> dict[str, float | None]:
    return {
        "lead": race.lead,
        "tokens_per_second": race.tokens / race.seconds,
        "flops_per_second": race.flops / race.seconds,
        "share_of_peak": race.share_of_peak(race.seconds),
    }
