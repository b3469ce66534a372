"""Races jaxrnn against torch, Flax, a hand-written lax.scan and ONNX Runtime, on the device that JAX finds."""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks import (
    contenders,
    footprint,
    machine,
    output,
    peak,
    race,
    sentences,
    suites,
    summary,
    table,
    target,
    timing,
)
from benchmarks.contenders import OURS, PEERS
from benchmarks.problems import Recurrence

SUITES = suites.RACES | footprint.SUITES | {"target": target.ABOUT}
OTHERS = ("scan", *PEERS)
DTYPES = ("float64", "float32", "bfloat16", "float16")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:9} {about}" for name, about in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="which suites to run (default: all, but target only on a GPU)")
    add(
        "--only", action="append", metavar="TEXT", help="keep the cases whose name and mode hold TEXT; repeat to narrow"
    )
    add(
        "--peers",
        nargs="*",
        choices=OTHERS,
        default=OTHERS,
        metavar="NAME",
        help=f"who runs beside jaxrnn, of {', '.join(OTHERS)} (default: all); scan is jaxrnn's own backend='scan'",
    )
    add("--dtype", choices=DTYPES, default="float32", help="of all suites but target (default: %(default)s)")
    add("--seconds", type=float, default=0.8, help="timing budget of a case; 0 times one call (default: %(default)s)")
    add("--limit", type=float, default=math.inf, metavar="SECONDS", help="after which target starts nothing more")
    add(
        "--jobs",
        type=int,
        default=machine.cores() + 2,
        help="how many of target's contenders compile at once; they are timed one by one (default: %(default)s)",
    )
    add("--conllu", type=Path, metavar="FILE", help="the tagger's sentence lengths (default: a seeded distribution)")
    add("--out", type=Path, default=Path(__file__).parent / "results", metavar="FOLDER", help="for the JSON and chart")
    options = parser.parse_args(argv)
    for unknown in sorted(set(options.suites) - SUITES.keys()):
        parser.error(f"there is no suite {unknown!r}; choose from {', '.join(SUITES)}")
    if not options.seconds >= 0:
        parser.error("--seconds cannot be negative")
    if not options.limit > 0 or options.jobs < 1:
        parser.error("--limit and --jobs must be positive")
    try:
        options.lengths = sentences.read_lengths(options.conllu) if options.conllu else sentences.typical_lengths()
    except (OSError, ValueError) as error:
        parser.error(f"--conllu: {error}")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options, start = parse(argv), time.perf_counter()
    # JAX shares an accelerator's memory with torch, and with the processes that measure footprints.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    skipped = {name: why for name in options.peers if (why := contenders.obstacle(name, jax.default_backend()))}
    others = [name for name in OTHERS if name in options.peers and name not in skipped]
    failures: list[str] = []
    run = {
        "machine": machine.describe(),
        "dtype": options.dtype,
        "peers": [name for name in others if name in PEERS],
        "skipped": skipped,
        "sentences": options.conllu.name if options.conllu else "seeded",
        "failures": failures,
    }
    print(output.caption(run))
    print(", ".join(f"{name} {version}" for name, version in run["machine"]["versions"].items()))
    chosen = options.suites or [suite for suite in SUITES if suite != "target" or jax.default_backend() == "gpu"]
    if not suites.RACES.keys().isdisjoint(chosen):
        print(f"multiply-add peak: {peak.flops_per_second(options.dtype) / 1e9:.0f} GFLOP/s")
    for name, why in skipped.items():
        print(f"skipping {name}: {why}")

    races: list[race.Race] = []
    footprints: list[footprint.Footprint] = []
    written: list[Path] = []
    for suite in chosen:
        if suite in suites.RACES:
            races.extend(_races(suite, options, others, failures))
        elif suite in footprint.SUITES:
            footprints.extend(_footprints(suite, options, others))
    if races or footprints or failures:
        if summaries := summary.summarise(races):
            print(f"\n{table.summary_table(summaries)}")
        written += output.save(options.out, run, races, footprints)
    if "target" in chosen:
        written += _target(options, run, start + options.limit)
    if not written:
        print("No case matches --only.")
        return 2
    print(f"\nwrote {' and '.join(map(str, written))} after {time.perf_counter() - start:.0f} s")
    for failure in failures:
        print(f"FAILED {failure}")
    return 1 if failures else 0


def _chosen(options: argparse.Namespace, name: str, mode: str) -> bool:
    return all(text in f"{name} {mode}" for text in options.only or ())


def _races(suite: str, options: argparse.Namespace, others: list[str], failures: list[str]) -> Iterator[race.Race]:
    problems = [p for p in suites.problems(suite, options.dtype, options.lengths) if _chosen(options, p.name, p.mode)]
    columns = [OURS, *(["built-in"] if suite == "custom" else []), *others]
    if suite not in ("custom", "rl") and "torch-compile" in columns:
        columns.remove("torch-compile")
    if problems:
        print(f"\n{suite}: {SUITES[suite]}\n{table.race_heading(columns)}", flush=True)
    while problems:
        problem = problems.pop(0)  # so that its arrays are freed when it is done
        if isinstance(problem, Recurrence) and problem.author == "equinox" and not importlib.util.find_spec("equinox"):
            print(f"skipping {problem.name}: equinox is not installed")
            continue
        try:
            result = race.run(suite, problem, others, options.seconds, peak.flops_per_second(problem.dtype))
        except race.Disagreement as error:
            failures.append(f"{problem.name} {problem.mode}: {error}")
            print(f"FAILED {failures[-1]}", flush=True)
        else:
            print(table.race_line(result, columns), flush=True)
            yield result


def _target(options: argparse.Namespace, run: dict[str, Any], deadline: float) -> list[Path]:
    problems = [problem for problem in suites.target() if _chosen(options, problem.name, problem.mode)]
    if not problems:
        return []
    peers = [name for name in run["peers"] if name in target.PEERS]
    outcome, shown = target.Outcome(), 0
    print(f"\ntarget: {target.ABOUT}\n{table.result_heading()}", flush=True)
    for _ in target.run(outcome, problems, peers, options.jobs, timing.MIN_ROUNDS if options.seconds else 1, deadline):
        for result in outcome.results[shown:]:
            print(table.result_line(result), flush=True)
        shown = len(outcome.results)
        written = output.save_target(options.out, run | {"peers": peers, "jobs": options.jobs}, outcome)
    for line in outcome.refusals:
        print(f"refused: {line}")
    print(f"\n{table.verdict_table(target.verdicts(outcome.results))}")
    print(f"{len({result.case for result in outcome.results})} of {len(problems)} cases have results")
    run["failures"] += outcome.failures
    return written


def _footprints(suite: str, options: argparse.Namespace, others: list[str]) -> Iterator[footprint.Footprint]:
    probes = [p for p in footprint.probes(suite, options.dtype) if _chosen(options, p.name, p.problem.mode)]
    if probes:
        print(f"\n{suite}: {SUITES[suite]}\n{table.footprint_heading()}", flush=True)
    for probe in probes:
        for column in probe.columns:
            if column in others or column not in PEERS:
                result = footprint.run(suite, probe, column)
                print(table.footprint_line(result), flush=True)
                yield result
