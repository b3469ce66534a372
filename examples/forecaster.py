"""Forecasts the columns of a CSV file with one GRU, which reads each column alone, a segment at a time.

    python examples/forecaster.py
    python examples/forecaster.py readings.csv --columns temperature --past 96 --future 24 --loss l2

Rows are taken as evenly spaced. Missing values are masked, never filled in. Errors are in standard
deviations of the training rows. Reading in segments follows Lin et al. (2023), "SegRNN".
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxrnn
from jaxrnn import training

MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"]
CALENDAR = ["year", "month", "day", "hour", "minute", "second"]
RATE, BATCH_SIZE = 2e-3, 64


def read(path: Path, names: list[str] | None = None, decimal: str = ".", encoding: str = "utf-8-sig") -> pd.DataFrame:
    """The named columns, or all that hold measurements, oldest row first and with NaN where a value is missing."""
    table = common.read_table(path, encoding)
    if pd.to_numeric(table.columns.str.replace(",", "."), errors="coerce").notna().any():
        raise ValueError(f"{path} needs a header of names, but its first full row is {list(table.columns)}.")
    table = table.mask(table.apply(lambda cells: cells.str.lower().isin(MISSING)))
    dates = {name: found for name in table if (found := as_dates(table[name])) is not None}
    parts = {name.lower(): table[name] for name in table if name.lower() in CALENDAR}
    if not dates and {"year", "month", "day"} <= parts.keys():
        dates = {"year, month, day": pd.to_datetime(pd.DataFrame(parts), errors="coerce")}
    if names:
        frame = pd.concat([as_numbers(common.column(table, name), decimal) for name in names], axis=1)
    else:
        kept = [name for name in table if name not in dates and name.lower() not in CALENDAR]
        numeric = [name for name in kept if table[name].dropna().str.fullmatch(r"\W*\d[-+\d.,eE\s]*\W*").mean() > 0.5]
        frame = pd.DataFrame({name: as_numbers(table[name], decimal) for name in numeric})
        frame = frame.loc[:, ~(frame.diff().iloc[1:].abs() == 1).all()]  # a row number is no measurement
    if frame.empty:
        raise ValueError(f"{path} has no column of plain numbers among {list(table)}.")
    return in_order(frame, *next(iter(dates.items()))) if dates else frame


def as_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    swapped = cells.str.translate(str.maketrans(",.", ".,")) if decimal == "," else cells
    numbers = pd.to_numeric(swapped.str.replace("\N{MINUS SIGN}", "-"), errors="coerce").astype(float)
    for line, cell in cells[cells.notna() & ~np.isfinite(numbers)].head(1).items():
        raise ValueError(
            f"Line {line}: {cell!r} in column {cells.name!r} is not a plain number. "
            "Correct it, set --decimal to the file's decimal mark, or choose other --columns."
        )
    return numbers


def as_dates(cells: pd.Series) -> pd.Series | None:
    """Only the order of dates matters, so 01/02 is read whichever way puts fewer rows out of order."""
    if cells.name.lower() in ("date", "time", "timestamp") and cells.str.fullmatch(r"\d+(?:\.\d+)?").all():
        return pd.to_numeric(cells)
    if not cells.str.contains(r"\d+[-/.]\w+[-/.]\d|^\d{4}-\d\d$|[^\W\d]{3}.*\d{4}", na=False).mean() > 0.5:
        return None
    readings = [pd.to_datetime(cells, format="mixed", dayfirst=d, utc=True, errors="coerce") for d in (False, True)]
    dates = min(readings, key=lambda dates: min((dates > dates.shift()).sum(), (dates < dates.shift()).sum()))
    return dates if dates.notna().mean() > 0.5 else None


def in_order(frame: pd.DataFrame, name: str, dates: pd.Series) -> pd.DataFrame:
    if dates.iloc[0] > dates.iloc[-1]:
        frame, dates = frame[::-1], dates[::-1]
    for line in dates.index[dates.isna() | (dates < dates.shift())][:1]:
        raise ValueError(f"Line {line}: the date in {name!r} is missing, unreadable or out of order. Sort by time.")
    gaps = dates.diff()
    if uneven := (abs(gaps - gaps.median()) > gaps.median() / 2).sum():
        print(f"{uneven} rows do not follow the one before at the usual interval; they are read as if they did.")
    return frame


def made_up() -> pd.DataFrame:
    """Daily and weekly cycles with noise, and a twentieth of the values missing."""
    rng, hours = np.random.default_rng(0), np.arange(2000)
    load = np.sin(2 * np.pi * hours / 24) + 0.5 * np.sin(2 * np.pi * hours / 168) + rng.normal(0, 0.1, len(hours))
    return pd.DataFrame({"load": np.where(rng.random(len(hours)) < 0.05, np.nan, load)})


def build(key: jax.Array, segment: int, hidden_size: int, future: int) -> jaxrnn.Stack:
    recurrent_key, output_key = jax.random.split(key)
    return jaxrnn.Stack(
        (jaxrnn.GRU.init(recurrent_key, 2 * segment, hidden_size), jaxrnn.Linear.init(output_key, hidden_size, future))
    )


def last_known(past: jax.Array) -> jax.Array:
    """[batch, 1, columns]: each column's last value, or its training mean, 0, if it has none."""
    latest = jnp.where(jnp.isnan(past), 0, jnp.arange(past.shape[1])[None, :, None]).max(1, keepdims=True)
    return jnp.nan_to_num(jnp.take_along_axis(past, latest, 1))


def forecast(model: jaxrnn.Stack, past: jax.Array) -> jax.Array:
    """[batch, past, columns] to [batch, future, columns]. The model sees, and predicts, changes from the last value."""
    level, segment = last_known(past), len(model.layers[0].input_weight) // 2
    changes = (past - level).swapaxes(1, 2).reshape(len(past), past.shape[2], -1, segment)
    inputs = jnp.concatenate([jnp.nan_to_num(changes), jnp.isnan(changes).astype(changes.dtype)], axis=-1)
    return level + jaxrnn.encode(model, inputs).swapaxes(1, 2)


def loss(model: jaxrnn.Stack, batch: Any, key: Any, *, error: Callable[..., jax.Array]) -> training.Loss:
    past, future = batch
    return training.Loss(error(forecast(model, past), future, mask=~jnp.isnan(future)), (~jnp.isnan(future)).sum())


def scores(model: jaxrnn.Stack, batch: Any, key: None) -> training.Loss:
    past, future = batch
    known = ~jnp.isnan(future)
    guesses = {"model": forecast(model, past), "last value": jnp.broadcast_to(last_known(past), future.shape)}
    errors = {"MSE": jaxrnn.l2_loss, "MAE": jaxrnn.l1_loss}
    metrics = {f"{g} {e}": errors[e](guesses[g], future, mask=known) for g in guesses for e in errors}
    return training.Loss(metrics["model MSE"], known.sum(), metrics=metrics)


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__, "forecaster.png")
    parser.add_argument("file", nargs="?", type=Path, help="a CSV file with a header")
    parser.add_argument("--columns", nargs="+", help="those to forecast; without it, all measurements")
    parser.add_argument("--decimal", choices=(".", ","), default=".", help="the file's decimal mark")
    parser.add_argument("--past", type=common.positive, default=96, help="rows to read")
    parser.add_argument("--future", type=common.positive, default=24, help="rows to forecast")
    parser.add_argument("--segment", type=common.positive, default=24, help="rows in one step of the GRU")
    parser.add_argument("--loss", choices=("l1", "l2"), default="l1", help="l1 aims at the median and l2 at the mean")
    parser.add_argument(
        "--split", type=common.positive, nargs=3, help="the rows where training, validation and test end; else 70/10/20"
    )
    parser.add_argument("--hidden-size", type=common.positive, default=128, help="of the GRU")
    parser.add_argument("--epochs", type=common.positive, default=10, help="passes over the training rows")
    args = parser.parse_args(argv)
    if args.past % args.segment:
        parser.error(f"--past {args.past} must be a multiple of --segment {args.segment}")

    frame = read(args.file, args.columns, args.decimal, args.encoding) if args.file else made_up()
    print(f"{len(frame)} rows of {', '.join(frame)}, with {frame.isna().sum().sum()} values missing")
    ends = args.split or [len(frame) * tenths // 10 for tenths in (7, 8, 10)]
    if ends[-1] > len(frame) or min(np.diff([args.past, *ends])) < args.future:
        raise ValueError(
            f"{len(frame)} rows split at {ends} are too few for --past {args.past} --future {args.future}."
        )
    mean, deviation = frame[: ends[0]].mean(), frame[: ends[0]].std(ddof=0).replace(0, 1)
    for name in mean.index[mean.isna()]:
        raise ValueError(f"Column {name!r} has no value in the training rows. Choose other --columns.")
    series = ((frame - mean) / deviation).to_numpy(np.float32)
    train, held_out, test = (
        training.sliding_windows(series[start - args.past : end], args.past, args.future, BATCH_SIZE, seed=args.seed)
        for start, end in zip([args.past, *ends[:2]], ends, strict=True)
    )
    fitted = jaxrnn.fit(
        build(jax.random.key(args.seed), args.segment, args.hidden_size, args.future),
        functools.partial(loss, error={"l1": jaxrnn.l1_loss, "l2": jaxrnn.l2_loss}[args.loss]),
        common.optimizer(RATE, args.epochs * len(train)),
        train,
        epochs=args.epochs,
        validation=held_out,
        patience=args.epochs,
        callback=common.show,
    )
    found = training.evaluate(fitted.model, scores, test)
    for guess in "model", "last value":
        print(f"test, {guess}: MSE {found[f'{guess} MSE']:.4f}  MAE {found[f'{guess} MAE']:.4f}")

    name, now = frame.columns[0], ends[-1] - args.future
    past = series[None, now - args.past : now]
    with common.drawing(args.plot, 2) as (left, right):
        common.draw_history(left, fitted.history)
        right.plot(range(-args.past, args.future), frame[name].iloc[now - args.past : ends[-1]], "k", label="measured")
        for label, guess in ("model", forecast(fitted.model, past)), ("last value", last_known(past)):
            right.plot(np.broadcast_to(guess[0, :, 0], args.future) * deviation[name] + mean[name], label=label)
        right.set(xlabel="rows from the forecast's start", ylabel=name, title="The last test window")
        right.legend()


if __name__ == "__main__":
    common.run(main)
