"""One array as a tensor and a note, which says what safetensors cannot."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

ARRAYS = jax.Array, np.ndarray, np.generic

NATIVE_TYPES = {
    "bool": "BOOL",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}
# safetensors cannot give these back to NumPy, so they are stored as bytes along one more axis.
BYTE_TYPES = ("complex128", "float8_e4m3fn", "float8_e5m2", "int4", "uint4")
KEY_TYPES = ("threefry2x32", "rbg", "unsafe_rbg")
WEAK_TYPES = {"i": int, "f": float, "c": complex}


def checksum(text: str, names: Iterable[str], read: Callable[[str], np.ndarray]) -> str:
    """The CRC-32 of `text`, and then of each named array's name, type, shape and bytes."""
    total = zlib.crc32(text.encode())
    for name in sorted(names):
        array = read(name)
        total = zlib.crc32(f"{name} {array.dtype.name} {list(array.shape)}".encode(), total)
        total = zlib.crc32(array.ravel().view(np.uint8).data, total)
    return f"{total:08x}"


def to_tensor(array: Any) -> tuple[np.ndarray, dict[str, Any]]:
    """Raises `TypeError` with the reason if `array` cannot be stored."""
    if isinstance(array, jax.core.Tracer):
        raise TypeError("it is being traced. Call save outside jit, grad and vmap.")
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("it is a masked array. Save its data and its mask apart.")
    note: dict[str, Any] = {"kind": "scalar" if isinstance(array, np.generic) else "numpy"}
    if isinstance(array, jax.Array):
        note = {"kind": "weak" if jax.typeof(array).weak_type else "jax"}
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            note, array = {"kind": "key", "generator": str(jax.random.key_impl(array))}, jax.random.key_data(array)
            if note["generator"] not in KEY_TYPES:
                raise TypeError(f"it is a key of the generator {note['generator']}. Save its jax.random.key_data.")
    name = array.dtype.name
    if name not in NATIVE_TYPES and name not in BYTE_TYPES:
        raise TypeError(f"arrays of {array.dtype} cannot be stored. Convert it to a numeric type or a list.")
    tensor = np.asarray(array, np.dtype(name), order="C")  # safetensors reads the memory as it lies
    if name in BYTE_TYPES:
        return tensor[..., None].view(np.uint8), note | {"dtype": name}
    return tensor, note


def from_tensor(tensor: np.ndarray, note: dict[str, Any], sharding: jax.sharding.Sharding | None) -> Any:
    """The inverse of `to_tensor`. Raises `ValueError` or `TypeError` if the note does not fit the tensor."""
    if "dtype" in note:
        if note["dtype"] not in BYTE_TYPES or tensor.dtype != np.uint8:
            raise ValueError(f"{tensor.dtype} cannot be read as {note['dtype']!r:.40}")
        tensor = tensor.view(note["dtype"]).squeeze(-1)
    kind = note.get("kind")
    if kind not in ("jax", "weak", "key", "numpy", "scalar"):
        raise ValueError(f"{kind!r:.40} is no kind of array")
    if kind == "scalar":
        return tensor[()]
    if kind == "numpy" or jax.dtypes.canonicalize_dtype(tensor.dtype) != tensor.dtype:
        return tensor  # without jax_enable_x64, only NumPy keeps all 64 bits
    if sharding is None:
        array = jnp.asarray(tensor)
    else:
        array = jax.make_array_from_callback(tensor.shape, sharding, lambda index: tensor[index or ...])
    if kind == "key":
        if note.get("generator") not in KEY_TYPES:
            raise ValueError(f"{note.get('generator')!r:.40} is no random generator")
        return jax.random.wrap_key_data(array, impl=note["generator"])
    weak_type = WEAK_TYPES.get(tensor.dtype.kind)
    if kind == "weak" and weak_type and jax.dtypes.canonicalize_dtype(weak_type) == tensor.dtype:
        return jnp.full(array.shape, weak_type(0)).at[...].set(array)  # no conversion makes an array weak
    return array
