"""gramian as a guest in someone else's process."""

import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info

import gramian as gm


def job(seed):
    """One number from each part of the library."""
    x = np.random.default_rng(seed).normal(size=(20, 4))
    module = gm.architecture("chain:4-6-8").to_module(seed=seed)
    return [
        gm.data_gram("du:4,depth=3", x, normalize=True).least_eigenvalue().value,
        gm.finite_gram(module, x).matrix.sum(),
        gm.min_potential("chain:4-6-8").excess,
        gm.PotentialPenalty(module, (4,))().item(),
        gm.sparse_code(x, x[:7].T).codes.sum(),
        gm.forecast("residual:4-6x3").value,
    ]


def global_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),  # noqa: NPY002
        torch.get_rng_state().tolist(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        np.geterr(),
        [library["num_threads"] for library in threadpool_info()],
        list(warnings.filters),
    )


def test_threads_agree_with_a_serial_run_and_global_state_is_left_alone():
    expected = [job(seed) for seed in range(4)]
    before = global_state()
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(job, range(4))), expected, rtol=1e-6)
    assert global_state() == before


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_a_worker_process_agrees_with_its_parent(method):
    expected = job(0)
    # PyTorch's own threads do not survive a fork, so a forked worker must turn them off, as its data loaders do.
    with multiprocessing.get_context(method).Pool(1, torch.set_num_threads, (1,)) as pool:
        np.testing.assert_allclose(pool.apply_async(job, (0,)).get(200), expected, rtol=1e-6)


def loaded_by(code):
    heavy = {"numba", "numpy", "torch", "torch._dynamo"}
    probe = f"import sys, gramian as gm\n{code}\nprint(*sorted({heavy} & set(sys.modules)))"
    return subprocess.run(
        [sys.executable, "-c", probe], capture_output=True, text=True, check=True
    ).stdout.split()


def test_nothing_heavy_is_imported_until_it_is_needed():
    assert loaded_by("import gramian.cli.main") == []
    assert loaded_by("gm.rank(['chain:4-8', 'dense:4-5x3'], by='potential')") == ["numpy"]
    assert "torch" not in loaded_by("gm.data_gram('du:2,depth=2', [[1, 0], [0, 1]]).least_eigenvalue()")
    plain = "import torch; module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))"
    job = "repr(gm.inspect(module, x=torch.randn(40, 3), y=torch.arange(40) % 2)); gm.PotentialPenalty(module, 3)"
    assert loaded_by(f"{plain}\n{job}") == ["numpy", "torch"]


def test_it_runs_where_no_folder_can_hold_a_cache(tmp_path):
    """A file stands wherever a cache folder would go, which stops root as surely as a read-only disk does."""
    package = tmp_path / "gramian"
    shutil.copytree(Path(gm.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()
    blocked = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(package / "__pycache__"))
    code = "import gramian as gm; print(gm.__file__, gm.data_gram('du:1,depth=1', [[1]], kind='nngp').matrix[0, 0])"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | blocked, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    path, value = done.stdout.rsplit(maxsplit=1)
    assert (Path(path).parent, float(value)) == (package, pytest.approx(1))


def test_a_missing_extra_names_its_install_command(tmp_path):
    (tmp_path / "t.parquet").touch()
    code = "import sys; sys.modules['pyarrow'] = None; import gramian as gm; gm.read_data('t.parquet')"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert 'pip install ".[parquet]"' in done.stderr
