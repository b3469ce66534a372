"""Runs the kernel's tests as they would be built for another x86 processor, on a host with AVX2 and binutils.

    python tests/processors/x86.py {sse2,avx,narrow,avx2,avx512} [arguments for pytest, in place of selection.txt]

"avx512" also needs Debian's packages bochs, bochs-term, bochsbios, vgabios and musl-dev.
"""

import dataclasses
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from jaxrnn.backends.cpu import engine, target

# How each differs from the host. LLVM splits vectors that are wider than the host's.
PROCESSORS = {
    "sse2": {"cpu": "x86-64", "features": "", "vector_bytes": 16, "registers": 16},  # no FMA
    "avx": {"cpu": "sandybridge", "features": "", "vector_bytes": 32, "registers": 16},  # no FMA
    "narrow": {"vector_bytes": 16, "registers": 32},  # with the tiles of Arm
    "avx2": {"vector_bytes": 32, "registers": 16},
    "avx512": {"vector_bytes": 64, "registers": 32},
}


def describe(objects):
    """What the machine code in these files uses."""
    listing = subprocess.run(["objdump", "-d", *objects], check=True, capture_output=True, text=True).stdout
    counts = {name: len(re.findall(f"{name}.*", listing)) for name in ("xmm", "ymm", "zmm", "vfmadd")}
    return f"{len(objects)} modules; instructions with {counts}"


def main(name, *arguments):
    processor = dataclasses.replace(target.host(), **PROCESSORS[name])
    target.host = lambda: processor
    arguments = list(arguments) or [f"@{Path(__file__).with_name('selection.txt')}"]
    with tempfile.TemporaryDirectory() as folder:
        objects, compile_module, calls = [], engine._compile, []

        def compile_and_keep(module, _):
            code = compile_module(module, processor)
            objects.append(Path(folder, f"{len(objects)}.o"))
            objects[-1].write_bytes(compile_module(module, bochs.TARGET) if name == "avx512" else code)
            return code

        engine._compile = compile_and_keep
        if name == "avx512":
            import bochs

            bochs.record(calls)
        status = pytest.main(arguments)
        print(describe(objects))
        return status or (name == "avx512" and not bochs.replay(calls, objects, Path(folder)))


if __name__ == "__main__":
    sys.exit(int(main(*sys.argv[1:])) if sys.argv[1:2] and sys.argv[1] in PROCESSORS else __doc__)
