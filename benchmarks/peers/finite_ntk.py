"""neural-tangents' finite NTK of 784-512-512-512-1 on 256 rows: jitted, by structured derivatives."""

import json
import time

import jax

jax.config.update("jax_enable_x64", True)

import neural_tangents as nt  # noqa: E402
import numpy as np  # noqa: E402
from neural_tangents import stax  # noqa: E402

layers = [layer for _ in range(3) for layer in (stax.Dense(512, b_std=0.1), stax.Relu())]
initialise, apply, _ = stax.serial(*layers, stax.Dense(1, b_std=0.1))
x = jax.numpy.asarray(np.random.default_rng(0).standard_normal((256, 784)))
weights = initialise(jax.random.PRNGKey(0), x.shape)[1]
weights = jax.tree_util.tree_map(lambda held: held.astype("float64"), weights)
kernel = jax.jit(nt.empirical_ntk_fn(apply, vmap_axes=0, implementation=3))
times = []
for _ in range(11):
    start = time.perf_counter()
    kernel(x, None, weights).block_until_ready()
    times.append(time.perf_counter() - start)
print(json.dumps(min(times[1:])))
