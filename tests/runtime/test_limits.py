import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch

import gramian as gm
from gramian.display import Result
from gramian.runtime import limits, threads
from gramian.runtime.entries import public_call

MB = 10**6
GROUPS = {
    "v2, limited above": (
        "0::/job/step",
        {
            "job/memory.max": 900 * MB,
            "job/memory.current": 700 * MB,
            "job/memory.stat": f"anon 1\ninactive_file {60 * MB}\nactive_file {40 * MB}",
            "job/cpu.max": "50000 100000",
            "job/step/memory.max": "max",
            "job/step/cpu.max": "max 100000",
        },
    ),
    "v2, in a container": ("0::/", {"memory.max": 300 * MB, "cpu.max": "100000 100000"}),
    "v1, with the host's path": (
        "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n1:name=systemd:/",
        {
            "memory/memory.limit_in_bytes": 400 * MB,
            "memory/memory.usage_in_bytes": 150 * MB,
            "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {50 * MB}",
            "cpu/cpu.cfs_quota_us": 100000,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/docker/cpu.cfs_quota_us": -1,
            "cpu/docker/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.mark.parametrize("kind", GROUPS)
def test_a_control_group_limits_memory_and_threads(kind, tmp_path, monkeypatch):
    membership, files = GROUPS[kind]
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_quotas", limits._quotas.__wrapped__)
    assert (limits.free_memory(), limits.usable_cores(), threads.thread_count()) == (300 * MB, 1, 1)
    with pytest.raises(gm.TooLargeError, match=r"300\.00 MB is free"):
        gm.dct_dictionary((64, 64))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
def test_ulimit_and_affinity_are_respected():
    code = (
        "import os, psutil; from gramian.runtime.limits import *; me = psutil.Process()\n"
        "me.rlimit(psutil.RLIMIT_AS, (me.memory_info().vms + 10**8,) * 2); me.cpu_affinity(me.cpu_affinity()[:1])\n"
        "assert 9e7 < free_memory() <= 1e8 and usable_cores() == 1"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("variable", "value", "count"), [("OMP", "1", 1), ("OMP", "3,2", 3), ("OMP", "x", 8)]
)
def test_the_environment_limits_threads_where_blas_is_not_seen(monkeypatch, variable, value, count):
    monkeypatch.setattr(threads, "_blas", lambda: SimpleNamespace(lib_controllers=[]))
    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    monkeypatch.setattr(os, "environ", {f"{variable}_NUM_THREADS": value})
    assert threads.thread_count() == count


def fail_on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: np.empty(2**57),
        lambda: np.empty((2**40, 2**40)),
        lambda: torch.empty(2**57),
        lambda: torch.empty(2**40, 2**40),
        fail_on_a_gpu,
    ],
)
def test_a_failed_allocation_is_too_large_in_functions_methods_and_users_modules(allocate):
    class Greedy(torch.nn.Linear):
        def forward(self, x):
            return allocate()

        def toarray(self):
            return allocate()

    greedy = Greedy(2, 2)
    for call in (
        lambda: gm.coherence(greedy),
        lambda: gm.finite_gram(greedy, np.eye(2)),
        lambda: gm.SparseCoder(greedy).fit(np.eye(2)),
        lambda: gm.prox.soft_threshold(greedy, 1.0),
    ):
        with pytest.raises(gm.TooLargeError):
            call()


def test_a_results_methods_and_a_huge_sparse_matrix_are_covered():
    class Greedy(Result):
        summary = charts = to_dict = lambda self: np.empty(2**57)
        __module__ = "gramian.greedy"

    for call in (Greedy().summary, lambda: gm.sparse_code(scipy.sparse.eye(10**6), np.eye(2))):
        with pytest.raises(gm.TooLargeError):
            call()


def test_other_errors_pass_and_guarded_functions_pickle():
    with pytest.raises(RuntimeError, match="shapes"), public_call("call"):
        raise RuntimeError("shapes")
    for function in (gm.coherence, gm.prox.soft_threshold):
        assert pickle.loads(pickle.dumps(function)) is function
