"""The training loop."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrnn.cell import PyTree
from jaxrnn.checks import check_count
from jaxrnn.signatures import check_signature
from jaxrnn.training import shards
from jaxrnn.training.step import (
    CompilerOptions,
    Loss,
    LossFunction,
    Means,
    Parts,
    TrainState,
    check_batches,
    evaluate,
    make_step,
)

if TYPE_CHECKING:
    import optax

    from jaxrnn.training.checkpoints import Checkpoints

Source = Iterable[Any] | Callable[[int], Iterable[Any]]
Record = dict[str, float]
Reason = Literal["finished", "patience", "callback", "non-finite", "interrupted"]


class Fitted(NamedTuple):
    """What `fit` returns."""

    model: PyTree
    history: list[Record]  # for each report: step, epoch, loss, gradient_norm, metrics, and validation_ ones
    stopped: Reason
    step: int  # the number of updates that made `model`


def fit(
    model: PyTree,
    loss: LossFunction,
    optimizer: optax.GradientTransformation,
    batches: Source,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    key: jax.Array | None = None,
    validation: Source | None = None,
    every: int | None = None,
    patience: int | None = None,
    callback: Callable[[Record, PyTree], bool | None] | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    compiler_options: CompilerOptions | None = None,
) -> Fitted:
    """Trains the floating-point arrays of `model`, which may be any pytree and is left as it is.

    A loss or gradient that is not finite ends the run with a warning that names the step, and so does
    Ctrl-C. Either way the last good model is returned.

    Args:
        loss: `loss(model, batch, key)` returns a scalar or a `training.Loss`; `key` is None in validation.
            If it declares `state`, it gets the state that it last returned, or None at the start of a pass.
        batches: any iterable, or a function from the epoch's number to one.
        epochs, steps: the run ends at whichever comes first; with neither, after one epoch.
        key: seeds the keys that `loss` is given. The default is `jax.random.key(0)`.
        validation: batches to evaluate at each report.
        every: the updates between reports; by default, an epoch. The last update always has one.
        patience: stops after this many reports without a lower validation loss, and returns the best model.
        callback: `callback(record, model)` is called at each report, and stops the run by returning True.
        checkpoints: a directory to save to at each report. A run that finds a checkpoint there resumes.
        mesh: shares the rows of each batch among its devices. All processes must pass the same batches.
        progress: whether to show a bar; by default, only on a terminal.
        compiler_options: for XLA, as `jax.jit` takes them; for example `jaxrnn.cuda_graph_options()`.

    >>> import optax
    >>> def loss(model, batch, key):
    ...     return jaxrnn.l2_loss(jaxrnn.scan(model, batch)[1], 2 * batch)
    >>> fitted = jaxrnn.fit(jaxrnn.Linear(jnp.zeros((1, 1))), loss, optax.sgd(0.5), [jnp.ones((4, 1))], epochs=2)
    >>> fitted.model.weight.tolist(), [record["loss"] for record in fitted.history]
    ([[2.0]], [4.0, 0.0])
    """
    from tqdm.auto import tqdm

    for name, count in ("epochs", epochs), ("steps", steps), ("every", every), ("patience", patience):
        check_count(name, 1 if count is None else count, 1)
    epochs = 1 if epochs is None and steps is None else epochs
    if patience is not None and validation is None:
        raise ValueError("patience counts reports without a lower validation loss, so it needs validation batches.")
    _check_source("batches", batches, reused=(epochs or 1) > 1)
    if validation is not None:
        _check_source("validation", validation, reused=True)
    if callback is not None:
        check_signature("callback", callback, "record", "model")
    run = _Run(TrainState.create(model, optimizer, key), patience, mesh)
    compiling: dict[str, Any] = {"mesh": mesh, "compiler_options": compiler_options}
    step = make_step(loss, optimizer, **compiling)

    with contextlib.ExitStack() as stack:
        store = None
        if checkpoints is not None:
            from jaxrnn.training.checkpoints import Checkpoints

            store = stack.enter_context(contextlib.closing(Checkpoints(checkpoints)))
            run.resume(store)
        places = itertools.islice(_places(batches, epochs, run.place), steps and max(steps - run.step, 0))
        total = min(steps or math.inf, epochs * len(batches) if epochs and isinstance(batches, Sized) else math.inf)
        hidden = True if jax.process_index() else None if progress is None else not progress
        bar = stack.enter_context(tqdm(total=total, initial=run.step, unit="update", disable=hidden))

        def report() -> bool:
            current = run.model()
            scores = {} if validation is None else evaluate(current, loss, _one_pass(validation, 0), **compiling)
            record = run.record(scores)
            bar.set_postfix({name: value for name, value in record.items() if name.endswith("loss")})
            if store is not None:
                run.save(store)
            return bool(callback and callback(dict(record), current))

        try:
            # Each update is looked at only once the next is under way, so the device never waits for Python.
            updates = () if run.is_stale() else _updates(step, run.train, places, store)
            for update, following in itertools.pairwise(itertools.chain(updates, [None])):
                assert update is not None
                if fault := run.accept(update):
                    return run.ended("non-finite", fault)
                bar.update()
                if following is None or (run.step % every == 0 if every else following.place[1] == 0):
                    if not _is_finite(run.train.parts.params):
                        return run.ended("non-finite", f"Step {run.step} made a weight that is not finite.")
                    if report():
                        return run.ended("callback")
                    if run.is_stale():
                        break
        except KeyboardInterrupt:
            return run.ended("interrupted", f"Training was interrupted after step {run.step}.")
    return run.ended("patience" if run.is_stale() else "finished")


class _Update(NamedTuple):
    train: TrainState
    result: Loss
    place: tuple[int, int]  # the epoch, and the batch's index in it


@dataclasses.dataclass
class _Run:
    """A run up to its last accepted update. No buffer is donated, so to keep a model is to keep a reference."""

    train: TrainState
    patience: int | None
    mesh: Mesh | None
    step: int = 0
    place: tuple[int, int] = (0, -1)
    history: list[Record] = dataclasses.field(default_factory=list)
    means: Means = dataclasses.field(default_factory=Means)
    earlier: Parts | None = None  # the model before the last update
    best: Parts | None = None
    best_report: int | None = None

    def accept(self, update: _Update) -> str | None:
        """Takes the update, or says what is wrong with it."""
        train, result, (epoch, index) = update
        for name, value in ("loss", result.mean), ("gradient's norm", (result.metrics or {})["gradient_norm"]):
            if not math.isfinite(value):
                return (
                    f"The {name} is {float(value)} at step {self.step + 1} (batch {index + 1} of epoch {epoch + 1}). "
                    "Look in that batch for NaN, or ids or lengths out of range; or lower the rate or clip gradients."
                )
        self.earlier, self.train, self.step, self.place = self.train.parts, train, self.step + 1, update.place
        self.means.add(result)
        return None

    def record(self, validation: Record) -> Record:
        record = {"step": self.step, "epoch": self.place[0] + 1, **self.means.result()}
        record |= {f"validation_{name}": value for name, value in validation.items()}
        lowest = math.inf if self.best_report is None else self.history[self.best_report]["validation_loss"]
        self.history.append(record)
        self.means = Means()
        if self.patience and validation["loss"] < lowest:
            self.best, self.best_report = self.train.parts, len(self.history) - 1
        return record

    def is_stale(self) -> bool:
        improved = 0 if self.best_report is None else self.best_report + 1
        return self.patience is not None and len(self.history) - improved >= self.patience

    def model(self, parts: Parts | None = None) -> PyTree:
        return shards.gathered(parts or self.train.parts, self.mesh).joined()

    def ended(self, reason: Reason, warning: str | None = None) -> Fitted:
        parts, step = self.train.parts, self.step
        if self.patience and self.best and self.best_report is not None:
            parts, step = self.best, int(self.history[self.best_report]["step"])
        elif reason == "non-finite" and self.earlier and not _is_finite(parts.params):
            parts, step = self.earlier, step - 1
        if warning:
            warnings.warn(f"{warning} fit returns the model after {step} updates.", RuntimeWarning, stacklevel=3)
        return Fitted(self.model(parts), self.history, reason, step)

    def save(self, store: Checkpoints) -> None:
        trees = {"training state": self.train.replace(state=None), "carried state": self.train.state, "best": self.best}
        notes = {"step": self.step, "place": self.place, "history": self.history, "best_report": self.best_report}
        store.save(self.step, shards.gathered(trees, self.mesh), notes)

    def resume(self, store: Checkpoints) -> None:
        if notes := store.load():
            self.step, self.place, self.history = notes["step"], tuple(notes["place"]), notes["history"]
            self.train, self.best_report = store.restored("training state", self.train), notes["best_report"]
            self.best = None if self.best_report is None else store.restored("best", self.train.parts)


def _is_finite(tree: PyTree) -> bool:
    return bool(_all_finite(tree))


@jax.jit
def _all_finite(tree: PyTree) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _check_source(name: str, source: Any, reused: bool) -> None:
    if not callable(source):
        check_batches(name, source)
    if reused and isinstance(source, Iterator):
        raise TypeError(f"{name} is an iterator, so it can be read only once. Pass a list, or a function of the epoch.")


def _one_pass(source: Source, epoch: int) -> Iterable[Any]:
    return source(epoch) if callable(source) else source


def _places(source: Source, epochs: int | None, done: tuple[int, int]) -> Iterator[tuple[tuple[int, int], Any]]:
    """The batches after the place `done`. An iterable may shuffle by a state of its own, so it is replayed."""
    for epoch in itertools.islice(itertools.count(), done[0] if callable(source) else 0, epochs):
        index = -1
        for index, batch in enumerate(_one_pass(source, epoch)):
            if (epoch, index) > done:
                yield (epoch, index), batch
        if index < 0 and epoch == 0:
            raise ValueError("batches is empty, or is an iterator that has already been read.")
        if index < 0 or isinstance(source, Iterator):
            return


def _updates(step: Any, train: TrainState, places: Iterable[Any], store: Checkpoints | None) -> Iterator[_Update]:
    for count, (place, batch) in enumerate(places):
        if place[1] == 0:
            train = train.replace(state=None)
        elif store is not None and count == 0:
            # Resuming within an epoch: only the loss knows the structure of its state, so ask it.
            train = train.replace(state=store.restored("carried state", step(train, batch)[0].state))
        train, result = step(train, batch)
        yield _Update(train, result, place)
