"""The minimum potential of fully connected networks, and designed frames."""

import time
from collections.abc import Iterator

import numpy as np

import gramian as gm
from benchmarks.harness import Row, at_most, best_times, within

CHAIN = "chain:3072-400-800-1600-3200"
WIDE = ("residual:64-128x3", "residual:784-1024x9", "dense:784-1024x6", "dense:783-1001-907-1024-511")

# The least coherence known for k lines in d dimensions, from Henry Cohn's table of Grassmannian packings.
PACKINGS = {
    (3, 6): 0.4472136,
    (5, 10): 1 / 3,
    (6, 16): 1 / 3,
    (7, 28): 1 / 3,
    (10, 16): 0.2,
    (15, 36): 0.2,
    (3, 8): 0.6475890,
    (3, 30): 0.8910197,
    (4, 60): 0.8090170,
    (8, 32): 1 / 3,
    (8, 50): 0.4515907,
    (16, 50): 0.2354691,
}


def run() -> Iterator[Row]:
    matrix = gm.min_potential(CHAIN).frame().to_dense()
    value, framed, product = best_times(
        lambda: gm.min_potential(CHAIN),
        lambda: gm.min_potential(CHAIN).frame(),
        lambda: matrix.T @ matrix,
        repeats=2,
    )
    yield at_most(f"minimum potential, {CHAIN}", value, product, "B^T B", 1)
    yield at_most("the same, with the frame that attains it", framed, product, "B^T B", 1)
    for spec in WIDE:
        (seconds,) = best_times(lambda spec=spec: gm.min_potential(spec), repeats=1, warm=False)
        yield within(f"minimum potential, {spec}", seconds, 10, "s")

    tight = {size: gm.design_frame(*size, objective="potential") for size in [*PACKINGS, (256, 1024)]}
    error = max(np.abs(b @ b.T - k / d * np.eye(d)).max() for (d, k), b in tight.items())
    yield within("tight frames, worst entry of B B^T - A I", float(error), 1e-10)
    above, seconds = [], []
    for size, known in PACKINGS.items():
        start = time.perf_counter()
        above.append(100 * max(0, gm.coherence(gm.design_frame(*size)) / known - 1))
        seconds.append(time.perf_counter() - start)
    yield within("packings, above the best known coherence, tenth best of twelve", sorted(above)[9], 0.1, "%")
    yield within("packings, above the best known coherence, worst of twelve", max(above), 2, "%")
    yield within("packings, slowest of twelve", max(seconds), 60, "s")
