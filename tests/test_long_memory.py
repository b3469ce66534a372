"""The example on the adding and copying problems."""

import importlib
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

pytest.importorskip("matplotlib")
sys.path.append(str(Path(__file__).parents[1] / "examples"))
long_memory = importlib.import_module("long_memory")

pytestmark = pytest.mark.standard_promotion


def test_the_adding_target_is_the_sum_of_one_flagged_number_from_each_half():
    xs, sums = jax.device_get(long_memory.adding_batch(jax.random.key(0), 50, 30))
    values, flags = xs[..., 0], xs[..., 1] == 1
    assert (flags.reshape(50, 2, 15).sum(-1) == 1).all()
    np.testing.assert_allclose(sums[:, 0], values[flags].reshape(50, 2).sum(1))


def test_the_copying_input_shows_its_symbols_only_at_the_start():
    xs, symbols = jax.device_get(long_memory.copying_batch(jax.random.key(0), 4, 30))
    assert (xs[:, :10].argmax(-1) == symbols).all()
    assert (xs[:, 10:].argmax(-1) == [8] * 9 + [9] + [8] * 10).all()


def test_it_learns_and_draws(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "picture.png"
    options = ["adding", "--cells", "MinGRU", "--steps", "22", "--width", "8", "--updates", "300", "--plot"]
    monkeypatch.setattr(sys, "argv", ["long_memory.py", *options, str(picture)])
    long_memory.main()
    assert float(capsys.readouterr().out.split("test loss ")[1].split()[0]) < 0.05
    assert picture.read_bytes().startswith(b"\x89PNG")
