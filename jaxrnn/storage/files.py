"""The file: its metadata, its limits, and writing it whole or not at all."""

from __future__ import annotations

import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from jaxrnn.cell import PyTree
from jaxrnn.storage import arrays, parts
from jaxrnn.storage.reading import NO_TEMPLATE, Reader
from jaxrnn.storage.writing import Writer

VERSION = 1
MAX_HEADER_BYTES = 16 * 2**20


def save(path: str | os.PathLike[str], tree: PyTree) -> None:
    """Writes the arrays and the structure of `tree` to one safetensors file.

    The file appears whole or not at all, so a failed save leaves an older one as it was. Code is never
    saved: a tree with classes or functions of your own is loaded with `like=`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jaxrnn.save(f"{folder}/model.safetensors", jaxrnn.Linear(jnp.eye(2)))
    ...     jaxrnn.load(f"{folder}/model.safetensors")
    Linear(weight=f32[2,2]): 4 parameters
    """
    target = Path(os.path.realpath(_checked_path("save(path, tree)", path)))  # a link keeps pointing at the file
    if parts.is_function(tree) and not parts.take_apart(tree) and not parts.function_name(tree):
        raise TypeError(f"Cannot save {parts.own_name(tree)}: it is a class or a function, which holds no weights.")
    writer = Writer()
    structure = json.dumps(writer.describe(tree), allow_nan=False, separators=(",", ":"))
    metadata = {"format": "jaxrnn", "version": str(VERSION), "structure": structure}
    metadata["checksum"] = arrays.checksum(structure, writer.tensors, writer.tensors.__getitem__)
    too_long = len(structure) > MAX_HEADER_BYTES  # checked first, since safetensors has a limit of its own
    if too_long or _header_size(data := safetensors.numpy.save(writer.tensors, metadata)) > MAX_HEADER_BYTES:
        raise ValueError(
            f"Cannot save {path}: describing the tree takes more than the {MAX_HEADER_BYTES} bytes allowed. "
            "Hold long lists of numbers as arrays, and stack many small arrays into one."
        )
    _replace(target, data)


def load(path: str | os.PathLike[str], like: PyTree = None) -> PyTree:
    """The tree that `save` wrote, bit for bit. Nothing that the file names is imported or run.

    Built-in layers, states and ordinary containers need no template. `like` supplies your own classes
    and functions: it has the saved tree's structure, shapes, types and static values, and its arrays
    may be `jax.ShapeDtypeStruct`s. Each array is placed on the devices of its counterpart in `like`.
    """
    with open(_checked_path("load(path, like=None)", path), "rb") as raw:
        start = raw.read(9)
    try:
        if start[8:] != b"{":
            raise ValueError("it is not a safetensors file, so jaxrnn.save did not write it.")
        if _header_size(start) > MAX_HEADER_BYTES:
            raise ValueError(f"it declares a header of {_header_size(start)} bytes; the limit is {MAX_HEADER_BYTES}.")
        with safetensors.safe_open(os.fspath(path), framework="np") as file:
            return Reader(file).read(_structure(file), NO_TEMPLATE if like is None else like)
    except safetensors.SafetensorError as error:
        raise ValueError(f"Cannot load {path}: it is truncated or damaged ({error}).") from None
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from None


def _checked_path(signature: str, path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{signature}: path must be a string or a Path, but is of type {type(path).__name__}.")
    return os.fspath(path)


def _header_size(data: bytes) -> int:
    return int.from_bytes(data[:8], "little")


def _structure(file: Any) -> object:
    metadata = file.metadata() or {}
    if metadata.get("format") != "jaxrnn":
        raise ValueError(
            "it is a safetensors file that jaxrnn.save did not write. For torch weights, use "
            "jaxrnn.from_torch(safetensors.numpy.load_file(path), prefix)."
        )
    version = metadata.get("version", "")[:20]
    if not version.isdecimal() or int(version) < 1:
        raise ValueError(f"it is damaged: its format version is {version!r}.")
    if int(version) > VERSION:
        raise ValueError(f"its format version {version} is newer than this release's, {VERSION}. Upgrade jaxrnn.")
    text, names = metadata.get("structure", ""), file.keys()
    # The reader has a better message for a type that only a newer release knows.
    is_readable = all(file.get_slice(name).get_dtype() in arrays.NATIVE_TYPES.values() for name in names)
    if "checksum" in metadata and is_readable and metadata["checksum"] != arrays.checksum(text, names, file.get_tensor):
        raise ValueError("it is damaged, or was edited: its contents do not match its checksum.")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("its structure is nested too deeply.") from None
    except ValueError as error:
        raise ValueError(f"it is damaged: its structure is not JSON ({error}).") from None


def _replace(target: Path, data: bytes) -> None:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {target}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"Cannot save {target}: it exists and is not a file.")
    partial = target.with_name(f".jaxrnn-{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # or a crash could leave the new name on an empty file
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
