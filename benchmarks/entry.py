"""What a contender hands in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """One way for one contender to solve one problem. The fastest entry of a column stands for it.

    `call` is what is timed, and returns only when the device has finished. `read` turns its first
    result into a tree of arrays in the problem's own layout. `prepare` compiles without running.
    `warm_ups` is how many calls after the first are still spent on optimising. `peak_bytes` is the
    most that a call holds on an accelerator on top of its arguments, or None if that is not known.
    """

    column: str
    variant: str
    call: Callable[[], Any]
    read: Callable[[Any], Any]
    prepare: Callable[[], Any] = lambda: None
    warm_ups: int = 0
    peak_bytes: Callable[[], int | None] = lambda: None
