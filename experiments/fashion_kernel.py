"""Classify Fashion-MNIST with the NTK of all 60,000 training images, never storing the 29 GB matrix.

Run it with `python -m experiments.fashion_kernel`.
"""

import resource
import time

import numpy as np

import gramian as gm
from experiments.common import fashion_mnist, remembered


def classify() -> dict[str, float]:
    (x, labels), (test, answers) = fashion_mnist("train"), fashion_mnist("test")
    centre = x.mean(axis=0)
    net = gm.du_network(784, 3, activation="relu")
    wall, cpu = time.perf_counter(), time.process_time()
    with gm.show_progress():
        found = gm.predict(
            net,
            x - centre,
            np.eye(10)[labels] - 0.1,
            test - centre,
            ridge=0.03,
            normalize=True,
            solver="iterative",
            tol=0.03,
            dtype="float32",
        )
    facts = found.to_dict()
    return {
        "accuracy": float(np.mean(found.mean.argmax(axis=1) == answers)),
        "passes": facts["passes"],
        "relative residual": facts["relative_residual"],
        "wall seconds": time.perf_counter() - wall,
        "CPU seconds": time.process_time() - cpu,
        "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


if __name__ == "__main__":
    for name, value in remembered("fashion_kernel", "all", classify).items():
        print(f"{name}: {value:.4g}")
