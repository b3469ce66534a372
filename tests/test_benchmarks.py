"""The benchmarks at toy sizes: every contender computes the same thing, and the bookkeeping is right."""

import gzip
import json
import sys
import time

import jax
import numpy as np
import pytest

from benchmarks import cli, contenders, footprint, peak, race, sentences, suites, summary, timing
from benchmarks.contenders import handwritten
from benchmarks.entry import Entry
from benchmarks.problems import Modern, Recurrence, Step, Training

pytestmark = pytest.mark.standard_promotion

SHAPE = 3, 5, 24, 4
SIZES = {"vocabulary": 11, "embedding": 4, "width": 5, "classes": 3}
PROBLEMS = [
    *(Recurrence(cell, *SHAPE, "forward") for cell in ("elman", "gru", "lstm")),
    Recurrence("elman", 1, 9, 3, 3, dtype="float64"),
    Recurrence("gru", *SHAPE, reset_rate=0.3),
    Recurrence("lstm", *SHAPE, mapped="examples"),
    Recurrence("gru", *SHAPE, mapped="models", members=2),
    Recurrence("lstm", *SHAPE, "encode"),
    *(Recurrence(cell, *SHAPE, author=author) for author, cell in suites.CUSTOM_CELLS),
    Step("lstm", 4, "in jit"),
    Step("gru", 4, "outside jit"),
    Training("lstm", ((4, 4, 4),) * 2, **SIZES),
    Training("lstm", ((2, 5, 1), (3, 3, 4)), **SIZES, depth=2, directions=2),
]


def made_up(case, **milliseconds):
    times = [race.Time(column, "", value / 1e3, [], 1.0, 0.0) for column, value in milliseconds.items()]
    return race.Race("grid", case, "forward", "float32", 10, 10**6, 1e9, contenders.PEERS, times)


@pytest.fixture
def toy_grid(monkeypatch):
    monkeypatch.setattr(suites, "GRID", [SHAPE])
    monkeypatch.setattr(peak, "flops_per_second", lambda dtype: 1e9)


@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: f"{problem.name} {problem.mode}")
def test_contenders_agree(problem):
    peers = [name for name in ("torch", "flax", "lax", "onnxruntime") if not contenders.obstacle(name, "cpu")]
    result = race.run("toy", problem, peers, 0, 1e9)
    assert {"jaxrnn", *peers} - {"onnxruntime"} <= {time.column for time in result.times}
    assert result.lead > 0


@pytest.mark.parametrize(("cell", "ways"), [("MinGRU", 3), ("attention", 2)])
def test_the_modern_cells_agree_with_their_loops(cell, ways):
    assert len(race.run("toy", Modern(cell, 2, 3, 4, 4), ["lax", "flax"], 0, 1e9).times) == ways


def test_a_run_prints_a_table_writes_json_and_names_a_missing_peer(toy_grid, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    arguments = ["grid", "--only", "elman", "--only", "forward", "--peers", "torch", "lax", "scan", "--seconds", "0"]
    assert cli.main([*arguments, "--out", str(tmp_path)]) == 0
    assert "skipping torch: torch is not installed" in capsys.readouterr().out
    record = json.loads((tmp_path / "results.json").read_text())
    (result,) = record["races"]
    assert {time["column"] for time in result["times"]} == {"jaxrnn", "scan", "lax"}
    assert result["flops"] == 2 * 3 * 5 * (4 + 24) * 24
    assert record["summary"][0]["lead"] == pytest.approx(result["lead"])
    assert record["machine"]["versions"]["jax"] == jax.__version__


def test_a_peer_that_computes_something_else_fails_the_run_untimed(toy_grid, tmp_path, capsys, monkeypatch):
    outputs = handwritten._outputs
    monkeypatch.setattr(handwritten, "_outputs", lambda *arguments: 1.001 * outputs(*arguments))
    assert cli.main(["grid", "--only", "elman", "--only", "forward", "--peers", "lax", "--out", str(tmp_path)]) == 1
    assert "lax (unroll 1) differs from jaxrnn by 1.0e-03" in capsys.readouterr().out
    assert json.loads((tmp_path / "results.json").read_text())["races"] == []


@pytest.mark.parametrize("wrong", [np.array([1.0, np.nan]), np.ones((2, 1))])
def test_nan_or_another_shape_never_passes_for_agreement(wrong):
    assert race.distance({"a": np.ones(2), "b": np.ones(2)}, {"a": np.ones(2), "b": wrong}) == (np.inf, "['b']")


@pytest.mark.parametrize("arguments", [["gird"], ["--peers", "theano"], ["--conllu", __file__], ["--seconds", "-1"]])
def test_bad_options_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        cli.parse(arguments)


def test_the_lead_is_over_the_fastest_peer_and_scan_is_not_one():
    races = [made_up("a", jaxrnn=1, scan=0.5, torch=8, flax=9), made_up("b", jaxrnn=2, scan=4, torch=7, flax=1)]
    (row,) = summary.summarise([*races, made_up("alone", jaxrnn=1)])
    assert row[:-1] == pytest.approx(("grid", "forward", 2.0, 0.5, "b", 1.0, 0.5))
    assert races[1].share_of_peak(races[1].seconds) == pytest.approx(0.5)


def test_the_chart_is_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks import chart

    chart.draw(summary.summarise([made_up("a", jaxrnn=1, torch=3)]), "a device", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_entries_take_turns_and_only_distant_ones_leave_early(monkeypatch):
    order = []

    def entry(column, seconds):
        return Entry(column, "", lambda: order.append(column) or seconds, None)

    monkeypatch.setattr(timing, "turn", lambda call: call())
    seconds = {"jaxrnn": 1, "torch": 3, "lax": 3.1, "flax": 9, "onnxruntime": 90}
    times = timing.rounds([entry(*item) for item in seconds.items()], 1e-9)
    assert list(map(len, times)) == [timing.MIN_ROUNDS] * 3 + [2, 1]
    assert order[:9] == [*seconds, "torch", "lax", "flax", "jaxrnn"]


def test_timing_waits_for_spinning_threads(monkeypatch):
    used = iter([0.0, 0.01, 0.01, 0.02, 0.02, 0.02])
    monkeypatch.setattr(time, "process_time", lambda: next(used))
    timing.wait_until_quiet(limit=60)
    assert list(used) == []


def test_the_peak_is_plausible():
    assert 1e8 < peak.cpu_peak(double=False, iterations=200_000) < 1e14


def test_peak_memory_counts_what_was_freed_again():
    growth = footprint.watch_memory()
    np.ones(10**8, np.uint8)
    if (peak_bytes := growth()) is None:
        pytest.skip("this system cannot reset a process's peak memory")
    assert peak_bytes == pytest.approx(10**8, rel=0.2)


def test_a_footprint_comes_back_from_its_own_process():
    result = footprint.run("compile", footprint.Probe(Recurrence("elman", *SHAPE)), "jaxrnn")
    assert result.first_call > result.seconds > 0


def test_sentence_lengths_count_words_only(tmp_path):
    path = tmp_path / "two.conllu.gz"
    path.write_bytes(gzip.compress(b"# text = I'm in\n1-2\tI'm\n1\tI\n2\t'm\n2.1\t_\n3\tin\n\n1\tGo\n"))
    assert sentences.read_lengths(path) == [3, 1]
