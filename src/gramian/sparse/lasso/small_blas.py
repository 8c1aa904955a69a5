"""Products of short vectors with parts of matrices, where a call to BLAS would cost more than the work."""

from typing import Any

import numpy as np

from gramian.runtime.arguments import Array
from gramian.runtime.compiled import compiled
from gramian.sparse.lasso.simd import WIDTH, load, multiply_add, repeat, store, total

# Compiled code here never allocates, so it can do without numba's reference counts.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "no_cfunc_wrapper": True, "_nrt": False}
entry = compiled(**_OPTIONS)
inner = compiled(**_OPTIONS, no_cpython_wrapper=True, forceinline=True)


def aligned(count: int, length: int) -> Array:
    """An empty matrix of at least `length` columns. Its rows start on cache lines, an odd number apart."""
    stride = (-(-length // WIDTH) | 1) * WIDTH
    memory = np.empty(count * stride + WIDTH)
    first = -(memory.ctypes.data // memory.itemsize) % WIDTH
    return memory[first : first + count * stride].reshape(count, stride)


@inner
def assign(out: Array, source: Array, factor: float, length: int) -> None:
    """out[:length] = factor * source[:length]."""
    for j in range(0, length, WIDTH):
        store(
            out, (j,), length - j, multiply_add(repeat(factor), load(source, (j,), length - j), repeat(0.0))
        )


@inner
def clear(out: Array, length: int) -> None:
    for j in range(0, length, WIDTH):
        store(out, (j,), length - j, repeat(0.0))


@inner
def add(out: Array, source: Array, factor: float, length: int) -> None:
    """out[:length] += factor * source[:length]."""
    for j in range(0, length, WIDTH):
        left = length - j
        store(out, (j,), left, multiply_add(repeat(factor), load(source, (j,), left), load(out, (j,), left)))


@inner
def dot(first: Array, second: Array, length: int) -> float:
    sums = repeat(0.0)
    for j in range(0, length, WIDTH):
        sums = multiply_add(load(first, (j,), length - j), load(second, (j,), length - j), sums)
    return total(sums)


@inner
def row_products(out: Array, rows: Array, count: int, vector: Array, length: int) -> None:
    """out[:count] = rows[:count, :length] @ vector[:length]."""
    for p in range(0, count, 4):
        q, r, s = min(p + 1, count - 1), min(p + 2, count - 1), min(p + 3, count - 1)
        a = b = c = d = repeat(0.0)
        for j in range(0, length, WIDTH):
            left = length - j
            part = load(vector, (j,), left)
            a = multiply_add(load(rows, (p, j), left), part, a)
            b = multiply_add(load(rows, (q, j), left), part, b)
            c = multiply_add(load(rows, (r, j), left), part, c)
            d = multiply_add(load(rows, (s, j), left), part, d)
        out[p], out[q], out[r], out[s] = total(a), total(b), total(c), total(d)


@inner
def subtract_rows(out: Array, length: int, factors: Array, count: int, rows: Array, picks: Any) -> None:
    """out[:length] -= factors[:count] @ rows[picks[:count], :length], with four vectors held in registers."""
    for p in range(0, length, 4 * WIDTH):
        q, r, s = p + WIDTH, p + 2 * WIDTH, p + 3 * WIDTH
        a, b = load(out, (p,), length - p), load(out, (q,), length - q)
        c, d = load(out, (r,), length - r), load(out, (s,), length - s)
        for i in range(count):
            row, factor = picks[i], repeat(-factors[i])
            a = multiply_add(load(rows, (row, p), length - p), factor, a)
            b = multiply_add(load(rows, (row, q), length - q), factor, b)
            c = multiply_add(load(rows, (row, r), length - r), factor, c)
            d = multiply_add(load(rows, (row, s), length - s), factor, d)
        store(out, (p,), length - p, a)
        store(out, (q,), length - q, b)
        store(out, (r,), length - r, c)
        store(out, (s,), length - s, d)


@inner
def add_outer(rows: Array, count: int, factors: Array, vector: Array, length: int) -> None:
    """rows[:count, :length] += outer(factors[:count], vector[:length])."""
    for i in range(count):
        add(rows[i], vector, factors[i], length)
