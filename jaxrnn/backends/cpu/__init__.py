"""A kernel for CPUs, generated from a loop's equations with llvmlite and called through XLA's FFI."""


def is_foreign(loop, equation):
    return "random" in equation.primitive.name


def obstacle(loop):
    return "the kernel is not written yet"
