"""The suite for GPUs and the command that runs it, with contenders and stages that misbehave."""

import json
import os
import select
import time

import numpy as np
import pytest

from benchmarks import cli, device, race, suites, target, worker
from benchmarks.problems import Recurrence

MILLISECONDS = {"jaxrnn": 8, "graphs": 4, "kernel": 1, "torch": 3, "lax": 16}
WAYS = {"torch": ["cuDNN"], "lax": ["unroll 1", "unroll 8"]}


@pytest.fixture
def run_with(monkeypatch, tmp_path):
    """Runs the suite on workers that only pretend. `kernel` is what that contender raises, or its answer."""

    def run(kernel, *arguments, ways=WAYS):
        running = set()

        class Pretender:
            def __init__(self, problem, column):
                self.problem, self.column, self.variants = problem, column, ways.get(column, ["time-major"])
                running.add(self)

            def ways(self, deadline):
                answer = kernel if self.column == "kernel" else 1.0
                if isinstance(answer, Exception):
                    raise answer
                return [worker.Way(variant, {"xs": np.full(2, answer)}, 2.0, 10**6) for variant in self.variants]

            def turn(self, deadline):
                assert kernel == 1.0 or all(other.column != "kernel" for other in running), "it may hold the device"
                return [MILLISECONDS[self.column] / 1e3 / (1 + index) for index in range(len(self.variants))]

            def stop(self):
                running.discard(self)

        monkeypatch.setattr(target, "Worker", Pretender)
        monkeypatch.setattr(cli.contenders, "obstacle", lambda *_: None)
        monkeypatch.setattr("benchmarks.chart.draw_times", lambda *_: None)
        options = ["--only", "h64 bfloat16", "--peers", "torch", "lax", "--jobs", "5", "--out", str(tmp_path)]
        code = cli.main(["target", *options, *arguments])
        assert not running
        return code, json.loads((tmp_path / "target.json").read_text())

    return run


def test_the_suite_has_every_cell_shape_and_precision_once():
    assert len({problem.name for problem in suites.target()}) == len([*suites.target()]) == 3 * 4 * 3


def test_built_in_cells_are_held_to_cudnn_and_a_users_to_the_best_loop(run_with):
    code, record = run_with(1.0)
    leads = {(row["rival"], row["column"]): (row["lead"], row["cases_at_goal"]) for row in record["verdicts"]}
    assert code == 0
    assert leads["cuDNN", "kernel"] == pytest.approx((3, 2))
    assert leads["cuDNN", "graphs"] == pytest.approx((0.75, 0))
    assert leads["lax.scan", "kernel"] == pytest.approx((8, 1))
    assert record["results"][0]["tokens_per_second"] == pytest.approx(16 * 512 / 0.008)


def test_torch_without_cudnn_does_not_stand_for_it(run_with):
    _, record = run_with(1.0, ways={"torch": ["fused"]})
    assert {row["rival"] for row in record["verdicts"]} == {"lax.scan"}


@pytest.mark.parametrize(
    ("kernel", "code", "lines"),
    [
        (1.2, 1, (3, 0, 0)),
        (np.nan, 1, (3, 0, 0)),
        (worker.Fault("crashed"), 1, (3, 0, 0)),
        (worker.Refusal("too wide"), 0, (0, 3, 0)),
        (TimeoutError(), 1, (1, 0, 2)),
    ],
    ids=["wrong", "nan", "crash", "refusal", "hang"],
)
def test_a_kernel_that_fails_is_never_timed_and_stops_nobody_else(run_with, kernel, code, lines):
    returned, record = run_with(kernel)
    assert (returned, tuple(len(record[name]) for name in ("failures", "refusals", "not_run"))) == (code, lines)
    assert [result["column"] for result in record["results"]] == ["jaxrnn", "graphs", "torch", "lax", "lax"] * 3


def test_nothing_starts_once_time_is_up(run_with):
    _, record = run_with(1.0, "--limit", "1")
    assert (record["results"], len(record["not_run"])) == ([], 3 * 5)


def test_a_worker_that_is_silent_or_dead_says_so():
    process = worker.Worker(Recurrence("elman", 1, 1, 1, 1), "lax")
    with pytest.raises(TimeoutError):
        process.ways(deadline=0)
    process._process.kill()
    with pytest.raises(worker.Fault, match="code -9"):
        process.turn(time.perf_counter() + 60)
    process.stop()


def test_sketches_keep_distances_and_miss_no_element():
    expected = np.random.default_rng(0).standard_normal((300, 400))
    one_off = expected.copy()
    one_off[123, 45] += 10
    for actual in expected + 0.01, one_off:
        sketched, _ = race.distance(worker.sketch(expected), worker.sketch(actual))
        assert sketched == pytest.approx(race.distance(expected, actual)[0], rel=0.1)


def test_only_a_peer_may_lose_its_half_precision_weight_gradient():
    problem, expected = Recurrence("gru", 1, 1, 1, 1, dtype="bfloat16"), {"xs": np.ones(2), "weights": np.ones(2)}
    lossy = expected | {"weights": np.full(2, 0.25)}
    assert race.agreement(problem, "lax", "", expected, lossy) == 0.75
    for column, answer in ("kernel", lossy), ("lax", expected | {"xs": np.zeros(2)}):
        with pytest.raises(race.Disagreement):
            race.agreement(problem, column, "", expected, answer)


def test_the_chart_of_times_is_drawn(tmp_path):
    from benchmarks import chart

    result = target.Result("a", "tf32", "kernel", "", 1e-3, [], 1, 1, None, 0, 0, "cuDNN")
    chart.draw_times([result], "a device", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_stage_that_hangs_is_stopped(tmp_path):
    assert device.run_until(0, ["-c", "import signal; signal.pause()"], tmp_path / "log", {}) is None


def test_what_a_stage_leaves_running_ends_with_it(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    script = f"import os, signal; held = open({str(pipe)!r}, 'w'); os.fork() or signal.pause()"
    assert device.run_until(time.monotonic() + 600, ["-c", script], tmp_path / "log", {}) == 0
    assert select.select([reader], [], [], 60)[0], "the pipe ends when its last writer does"
    os.close(reader)


@pytest.mark.parametrize(
    ("log", "code", "status", "failures"),
    [
        ("[gw0] [ 50%] PASSED tests/a.py::t[x y] \n[gw1] [100%] SKIPPED tests/a.py::u", 0, "passed", []),
        ("[gw0] [ 50%] PASSED tests/a.py::t", None, "out of time", []),
        ("[gw0] [ 50%] FAILED tests/a.py::t[x y] ", None, "failed", ["tests/a.py::t[x y]"]),
        ("tests/a.py::t PASSED [ 50%]\ntests/a.py::u ERROR [100%]", 1, "failed", ["tests/a.py::u"]),
        ("tests/a.py::t PASSED [ 50%]\ntests/a.py::u Fatal Python error", -11, "failed", []),
        ("tests/a.py::t SKIPPED (no device) [100%]", 0, "skipped", []),
    ],
)
def test_only_tests_that_ran_to_the_end_count_as_passed(log, code, status, failures):
    report = device.tally(log, code)
    assert (report["status"], report["failures"]) == (status, failures)
