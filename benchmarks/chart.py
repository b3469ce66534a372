"""Pictures of a run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.summary import Summary
from benchmarks.target import Result


def draw(summaries: Sequence[Summary], subtitle: str, path: Path) -> None:
    """Every case's lead, and each workload's geometric mean."""
    figure = Figure(figsize=(8, 1.7 + 0.36 * len(summaries)), layout="constrained")
    axes = figure.subplots()
    rows = range(len(summaries))
    means = [summary.lead for summary in summaries]
    colours = ["#7fb3d5" if mean >= 1 else "#f0a58f" for mean in means]
    axes.barh(rows, [mean - 1 for mean in means], 0.6, 1, color=colours, label="geometric mean")
    leads, places = zip(*((lead, row) for row in rows for lead in summaries[row].leads), strict=True)
    axes.scatter(leads, places, s=12, color="#1b2631", alpha=0.7, linewidths=0, zorder=3, label="one case")
    axes.axvline(1, color="#1b2631", linewidth=1)

    low, high = min(0.9, *leads) / 1.1, max(2, *leads) * 1.1
    ticks = [tick for tick in (0.1, 0.2, 0.5, 1, 1.5, 2, 3, 5, 10, 20, 50, 100) if low <= tick <= high]
    axes.set(xscale="log", xlim=(low, high), ylim=(len(summaries) - 0.4, -0.6))
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(rows, [f"{summary.suite}, {summary.mode}" for summary in summaries])
    axes.secondary_yaxis("right").set_yticks(rows, [f"{mean:.2f}x" for mean in means])
    axes.minorticks_off()
    axes.grid(axis="x", alpha=0.3)
    axes.set_axisbelow(True)
    axes.set_title(subtitle, fontsize=9)
    figure.suptitle("jaxrnn's lead over the fastest peer of each case")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=150)


def draw_times(results: Sequence[Result], subtitle: str, path: Path) -> None:
    """Each contender's fastest way in each case."""
    cases = list(dict.fromkeys(result.case for result in results))
    figure = Figure(figsize=(9, 2 + 0.3 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for column, marker in zip(dict.fromkeys(result.column for result in results), "oDs^v<>P*", strict=False):
        slowest_first = sorted((r for r in results if r.column == column), key=lambda result: -result.seconds)
        times = {cases.index(result.case): 1e3 * result.seconds for result in slowest_first}
        axes.scatter([*times.values()], [*times], marker=marker, alpha=0.8, label=column, zorder=3)
    axes.set(xscale="log", xlabel="milliseconds", ylim=(len(cases) - 0.4, -0.6))
    axes.set_yticks(range(len(cases)), cases)
    axes.grid(which="both", alpha=0.3)
    axes.set_title(subtitle, fontsize=9)
    figure.suptitle("Time of a forward and a backward pass")
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=150)
