"""Races jaxrnn's public API against other libraries. Start with `python -m benchmarks --help`.

`suites` lists `problems`; each of the `contenders` turns a problem into entries; `race` checks that
they agree and has `timing` time them; `footprint` measures memory and compile time in fresh
processes; `table` and `chart` show what came out. `target` is the suite for GPUs, with each
contender in a `worker` process, and `device` runs it with the tests, within a time limit.
"""
