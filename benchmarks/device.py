"""Tests jaxrnn on the accelerator that JAX finds and runs a short benchmark, from a checkout, within a time limit.

This process never loads JAX. Each stage runs in processes of its own, which are killed when its time is up.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TESTS = {
    "tests": [
        "tests/backends/test_portable.py",
        "tests/backends/test_parallel.py",
        "tests/test_conformance.py::test_reversed_and_time_major_without_padding",
        "tests/test_conformance.py::test_linear_recurrences_in_parallel",
    ],
    "kernel-tests": ["tests/gpu/test_kernel.py"],
}
SHARES = {"tests": 2, "kernel-tests": 3, "benchmark": 4}  # of the time that is left when a stage begins
TO_STOP = 6.0  # seconds of each stage's time that are kept for ending it
PROBE = """
import jax, jax.extend.backend as b
device = jax.devices()[0]
(platform,) = (name for name, client in b.backends().items() if client is device.client)
print("found", platform, getattr(device, "compute_capability", "-"), device.device_kind)
"""


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.device", description=__doc__)
    add = parser.add_argument
    add("out", type=Path, metavar="FOLDER", help="for the logs, the JSON and the chart")
    add("--seconds", type=float, default=460, help="the time limit of the whole run (default: %(default)s)")
    add("--stages", nargs="+", choices=SHARES, default=[*SHARES], help="those to share the time among (default: all)")
    add("--cpu", action="store_true", help="run on the CPU, to try this command itself")
    options = parser.parse_args(argv)
    if not 0 < options.seconds < float("inf"):
        parser.error("--seconds must be positive and finite")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options, start = parse(argv), time.monotonic()
    folder, deadline = options.out.resolve(), start + options.seconds
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"JAX_PLATFORMS": "cpu"} if options.cpu else {}
    run_until(start + options.seconds / 4, ["-c", PROBE], folder / "device.log", settings)
    found = re.search(r"^found (\w+) (\S+) (.*)", log := _read(folder / "device.log"), re.MULTILINE)
    platform, capability, kind = found.groups() if found else (None, None, None)
    if platform is None or (platform == "cpu" and not options.cpu):
        print(f"{log[-2000:]}\nJAX finds no accelerator. With --cpu, this command runs on the CPU.")
        return 2
    settings = {"JAX_PLATFORMS": "cpu" if options.cpu else f"{platform},cpu"}  # so that JAX fails rather than fall back
    record: dict[str, Any] = {"platform": platform, "device": kind, "stages": {}}
    print(f"{kind} ({platform})", flush=True)

    stages = [stage for stage in SHARES if stage in options.stages]
    if "kernel-tests" in stages and capability != "9.0" and not options.cpu:
        print("leaving out kernel-tests: they would run in the interpreter, since this is no Hopper GPU")
        stages.remove("kernel-tests")
    for index, stage in enumerate(stages):
        began = time.monotonic()
        ends = began + (deadline - began) * SHARES[stage] / sum(SHARES[later] for later in stages[index:])
        report = (_test if stage in TESTS else _benchmark)(stage, ends, folder, settings)
        record["stages"][stage] = report | {"seconds": round(time.monotonic() - began)}
        (folder / "device.json").write_text(json.dumps(record, indent=1) + "\n")
        print(f"{stage}: {json.dumps(record['stages'][stage])[:1500]}", flush=True)
    if "benchmark" in stages:
        print(_read(folder / "benchmark.log")[-6000:])
    verdict = ", ".join(f"{stage} {report['status']}" for stage, report in record["stages"].items())
    print(f"{verdict}; {time.monotonic() - start:.0f} s; all is in {folder}")
    return 0 if {report["status"] for report in record["stages"].values()} == {"passed"} else 1


def run_until(deadline: float, arguments: Sequence[str], log: Path, settings: dict[str, str]) -> int | None:
    """Python's exit code, or None if it had to be stopped. Ends by the `deadline`, and so does all that it started."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    shared = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with log.open("w") as file:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": subprocess.STDOUT}
        environment = os.environ | shared | settings
        process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, process_group=0, **streams)
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(max(0, deadline - TO_STOP - time.monotonic()))
        process.send_signal(signal.SIGINT)  # on which pytest reports the failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - 1 - time.monotonic()))
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver may never end
            process.wait(0.5)


def _test(stage: str, deadline: float, folder: Path, settings: dict[str, str]) -> dict[str, Any]:
    # Plugins and warnings that come with the machine's own packages must not fail the run.
    arguments = ["-m", "pytest", "-v", "--tb=short", "-W", "default", "-p", "no:cacheprovider", *TESTS[stage]]
    if importlib.util.find_spec("xdist"):  # it also replaces a process that crashes
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        arguments += ["-p", "xdist.plugin", f"-n{min(max(1, cores - 2), 14)}", "--dist=worksteal"]
    if importlib.util.find_spec("pytest_timeout"):  # a signal would not interrupt a wait for the device
        patience = max(60, (deadline - time.monotonic()) / 2)
        arguments += ["-p", "pytest_timeout", f"--timeout={patience:.0f}", "--timeout-method=thread"]
    # Tuning each tiny matmul would take most of the time. The benchmark checks the values of tuned programs.
    flags = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
    settings = settings | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "XLA_FLAGS": flags, "COLUMNS": "200"}
    if settings["JAX_PLATFORMS"] == "cpu":
        settings["PJRT_NPROC"] = "16"  # threads for the interpreter of the GPU kernel
    code = run_until(deadline, arguments, folder / f"{stage}.log", settings)
    return tally(_read(folder / f"{stage}.log"), code)


def tally(log: str, code: int | None) -> dict[str, Any]:
    """From the lines that pytest prints as it goes, since a run that is killed writes no report."""
    word, name = "(PASSED|FAILED|ERROR|SKIPPED)", r"(tests/\S+::\w+(?:\[.*?\])?)"
    endings = dict(re.findall(rf"^{name} {word}", log, re.MULTILINE))
    endings |= {test: ending for ending, test in re.findall(rf"^\[gw\d+\].*? {word} {name}", log, re.MULTILINE)}
    counts = collections.Counter(ending.lower() for ending in endings.values())
    failed = [test for test, ending in endings.items() if ending in ("FAILED", "ERROR")]
    collected = re.search(r"(?:collected |workers? \[)(\d+) items?", log)
    status = (
        "failed" if failed or code else "out of time" if code is None else "passed" if counts["passed"] else "skipped"
    )
    return {"status": status, "collected": collected and int(collected[1]), **counts, "failures": failed}


def _benchmark(stage: str, deadline: float, folder: Path, settings: dict[str, str]) -> dict[str, Any]:
    results = folder / "target.json"
    for earlier in results, results.with_suffix(".png"):
        earlier.unlink(missing_ok=True)
    limit = max(1, deadline - time.monotonic() - 3 * TO_STOP)  # which leaves time for its imports and its chart
    arguments = ["-m", "benchmarks", "target", "--peers", "torch", "lax", "flax", f"--limit={limit}", f"--out={folder}"]
    code = run_until(deadline, arguments, folder / f"{stage}.log", settings)
    record = collections.defaultdict(list, json.loads(results.read_text()) if results.exists() else {})
    cases = len({result["case"] for result in record["results"]})
    status = "failed" if record["failures"] or code else "passed" if cases and code == 0 else "out of time"
    counts = {name: len(record[name]) for name in ("refusals", "not_run")}
    return {"status": status, "cases": cases, **counts, "skipped": record["skipped"], "failures": record["failures"]}


def _read(log: Path) -> str:
    return log.read_text(errors="replace")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the stage in progress ends too
    sys.exit(main())
