"""What the examples share: the command line, an optimiser, reading a table, and drawing."""

import argparse
import collections
import csv
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optax


def parser(description: str | None, plot: str) -> argparse.ArgumentParser:
    class Help(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
        pass

    parser = argparse.ArgumentParser(description=description, formatter_class=Help)
    parser.add_argument("--plot", type=Path, default=plot, help="where the picture goes")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the input files")
    parser.add_argument("--seed", type=int, default=0, help="of the weights, the order of batches and dropout")
    return parser


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)


def run(main: Callable[[], None]) -> None:
    """Reports a fault in the input in one line."""
    try:
        main()
    except UnicodeDecodeError as error:
        sys.exit(f"error: a file is not {error.encoding} text. Name its encoding: --encoding cp1252, or utf-16.")
    except (OSError, ValueError, LookupError) as error:
        sys.exit(f"error: {error}")


def optimizer(rate: float, updates: int, weight_decay: float = 0.01) -> optax.GradientTransformation:
    """AdamW on clipped gradients, with a rate that rises for a tenth of the run and then falls to 0."""
    schedule = optax.warmup_cosine_decay_schedule(rate / 25, rate, updates // 10, updates)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=weight_decay))


def show(record: dict[str, float], model: Any) -> None:
    print("  ".join(f"{name} {value:.{4 * isinstance(value, float)}f}" for name, value in record.items()), flush=True)


def read_table(path: Path, encoding: str) -> Any:
    """A delimited file as a DataFrame of strings, indexed by line number, without titles or empty rows."""
    import pandas as pd

    text = path.read_text(encoding)

    def rows(separator: str) -> dict[int, list[str]]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            numbered = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise ValueError(f"{path}, line {reader.line_num}: {error}. Is a quote left open?") from None
        return {line: row for line, row in numbered if any(row)}

    def usual_width(table: dict[int, list[str]]) -> tuple[int, int]:
        widths = collections.Counter(map(len, table.values()))
        return max(widths.items(), key=lambda item: item[::-1], default=(0, 0))

    def fitting_rows(table: dict[int, list[str]]) -> int:
        width, count = usual_width(table)
        return count * (width > 1)

    table = max(map(rows, "\t;|,"), key=fitting_rows)
    width = usual_width(table)[0]
    first = next((line for line, row in table.items() if len(row) == width and (width == 1 or any(row[1:]))), None)
    if first is None or first == max(table):
        raise ValueError(f"{path} needs a header and at least one row below it.")
    header, body = table[first], {line: row for line, row in table.items() if line > first}
    for line, row in body.items():
        if len(row) < width or any(row[width:]):
            raise ValueError(f"{path}, line {line}: {len(row)} cells, but the header on line {first} has {width}.")
    header = [name or f"column {number}" for number, name in enumerate(header, 1)]
    if len({name.casefold() for name in header}) < width:
        raise ValueError(f"{path}, line {first}: the header {header} has a name twice.")
    return pd.DataFrame([row[:width] for row in body.values()], list(body), header)


def column(table: Any, name: str) -> Any:
    """The column called `name`, in any letter case."""
    for found in table:
        if found.casefold() == name.casefold():
            return table[found]
    raise ValueError(f"There is no column {name!r}; the header has {', '.join(map(repr, table))}.")


@contextmanager
def drawing(path: Path, panels: int = 1) -> Iterator[Any]:
    """Axes side by side, saved on leaving. A dollar sign in a label stays a dollar sign."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(5.5 * panels, 4), layout="constrained")
        yield figure.subplots(1, panels)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=110)
    print(f"Drew {path}")


def draw_history(axes: Any, history: list[dict[str, float]]) -> None:
    for name, label in ("loss", "training"), ("validation_loss", "validation"):
        axes.plot([record["step"] for record in history], [record[name] for record in history], ".-", label=label)
    axes.set(xlabel="updates", ylabel="loss")
    axes.legend()
