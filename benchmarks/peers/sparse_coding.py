"""Time SPAMS's lasso or SPORCO's convolutional coding on the problem in a .npz file."""

import json
import sys
import time

import numpy as np


def spams_lasso(problem, threads):
    import spams

    x, b = np.asfortranarray(problem["x"].T), np.asfortranarray(problem["b"])
    times = []
    for _ in range(int(problem["repeats"]) + 1):
        start = time.perf_counter()
        spams.lasso(x, D=b, lambda1=float(problem["penalty"]), numThreads=int(threads))
        times.append(time.perf_counter() - start)
    return min(times)


def sporco_admm(problem):
    """ADMM with its default adaptive step, until the objective of its sparse iterate reaches the goal."""
    from sporco.admm.cbpdn import ConvBPDN

    def solver(**options):
        settings = ConvBPDN.Options({"RelStopTol": 0.0, **options})
        return ConvBPDN(
            problem["filters"].transpose(1, 2, 0),
            problem["image"],
            float(problem["penalty"]),
            settings,
            dimK=0,
        )

    scout = solver(
        MaxMainIter=300, AuxVarObj=True, Callback=lambda run: run.itstat[-1].ObjFun <= problem["goal"]
    )
    scout.solve()
    # The timed run has its FFT plans ready, and does not compute the objective.
    start = time.perf_counter()
    solver(MaxMainIter=len(scout.itstat), FastSolve=True).solve()
    return {
        "seconds": time.perf_counter() - start,
        "reached": bool(scout.itstat[-1].ObjFun <= problem["goal"]),
    }


if __name__ == "__main__":
    job, file, *arguments = sys.argv[1:]
    print(json.dumps({"spams": spams_lasso, "sporco": sporco_admm}[job](dict(np.load(file)), *arguments)))
