"""Writing a run to disk."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import summary
from benchmarks.footprint import Footprint
from benchmarks.race import Race


def save(folder: Path, run: dict[str, Any], races: Sequence[Race], footprints: Sequence[Footprint]) -> list[Path]:
    """Writes `results.json`, and `results.png` if there is a lead to show and matplotlib to draw it."""
    folder.mkdir(parents=True, exist_ok=True)
    summaries = summary.summarise(races)
    record = run | {
        "summary": [row._asdict() for row in summaries],
        "races": [dataclasses.asdict(race) | _rates(race) for race in races],
        "footprints": [dataclasses.asdict(footprint) for footprint in footprints],
    }
    numbers, picture = folder / "results.json", folder / "results.png"
    numbers.write_text(json.dumps(record, indent=1) + "\n")
    if not summaries or importlib.util.find_spec("matplotlib") is None:
        picture.unlink(missing_ok=True)  # an earlier run's chart would not match these numbers
        return [numbers]

    from benchmarks import chart

    chart.draw(summaries, caption(run), picture)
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
