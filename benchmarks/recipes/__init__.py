"""Whole training recipes on real data, each beside its twin in torch. Start with `python -m benchmarks.recipes -h`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples"))  # the recipes are the examples' own models and losses
