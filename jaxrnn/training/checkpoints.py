"""A run's progress on disk, through Orbax. It holds arrays and JSON, and never code."""

from __future__ import annotations

import json
import os
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from jaxrnn.cell import PyTree
from jaxrnn.storage.arrays import checksum


class Checkpoints:
    """The latest complete checkpoint in `directory`. Orbax drops it only once the next is whole."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = directory if "://" in str(directory) else pathlib.Path(directory).expanduser().resolve()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, step_prefix="step", enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(self.directory, options=options, item_names=("arrays", "notes"))
        self._arrays: dict[str, np.ndarray] = {}

    def save(self, step: int, trees: dict[str, PyTree], notes: dict[str, Any]) -> None:
        """Saves named `trees` of arrays, and `notes` as JSON."""
        arrays = {
            f"{name}-{index}": np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
            for name, tree in trees.items()
            for index, leaf in enumerate(jax.tree.leaves(tree))
            if leaf.size  # Orbax refuses empty arrays
        }
        notes = {"layouts": {name: _layout(tree) for name, tree in trees.items()}, "notes": notes}
        notes["checksum"] = _checksum(notes, arrays)
        items = ocp.args.Composite(arrays=ocp.args.StandardSave(arrays), notes=ocp.args.JsonSave(notes))
        self._manager.save(step, args=items)

    def load(self) -> dict[str, Any] | None:
        """The latest notes, or None if nothing was saved. `restored` then gives the trees."""
        step = self._manager.latest_step()
        if step is None:
            return None
        try:
            items = ocp.args.Composite(arrays=ocp.args.StandardRestore(), notes=ocp.args.JsonRestore())
            found: Any = self._manager.restore(step, args=items)
            self._arrays, self._layouts = dict(found.arrays), found.notes["layouts"]
            if "checksum" in found.notes and found.notes.pop("checksum") != _checksum(found.notes, self._arrays):
                raise ValueError("its contents do not match its checksum.")
            return found.notes["notes"]
        except (OSError, ValueError, KeyError) as error:
            raise ValueError(f"Step {step} in {self.directory} is damaged, or fit did not write it: {error}") from error

    def restored(self, name: str, like: PyTree) -> PyTree:
        """The tree that was saved under `name`, which must match `like`."""
        saved, wanted = self._layouts[name], _layout(like)
        if saved != wanted:
            had, has = (
                next((a for a in one if a not in other), "none such")
                for one, other in ((saved, wanted), (wanted, saved))
            )
            raise ValueError(
                f"{self.directory} holds another run: its {name} has {had}, where this run's has {has}. "
                "Resume with the same model, optimiser and batches, or name an empty directory."
            )

        def restore(index: int, leaf: Any) -> jax.Array:
            array: Any = self._arrays.pop(f"{name}-{index}") if leaf.size else np.zeros(leaf.shape, leaf.dtype)
            return (
                jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else jnp.array(array)
            )

        leaves, structure = jax.tree.flatten(like)
        return jax.tree.unflatten(structure, (restore(*numbered) for numbered in enumerate(leaves)))

    def close(self) -> None:
        self._manager.close()


def _checksum(notes: dict[str, Any], arrays: dict[str, np.ndarray]) -> str:
    return checksum(json.dumps(notes, sort_keys=True), arrays, lambda name: np.asarray(arrays[name]))


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _layout(tree: PyTree) -> list[str]:
    leaves = jax.tree.leaves_with_path(tree)
    return [f"{jax.tree_util.keystr(path)} {leaf.dtype}{list(leaf.shape)}".strip() for path, leaf in leaves]
