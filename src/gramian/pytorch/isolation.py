"""Run a user's code without changing the random generators, and without depending on the caller's autograd mode."""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

_lock = threading.RLock()  # the generators are global, and torch.export patches PyTorch while it runs


def _unlock_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


@contextmanager
def isolated(seed: int | None = 0, device: torch.device | None = None) -> Iterator[None]:
    """Within the block, gradients are on, autocast is off, and the global generators start from `seed`.

    The generators are Python's, NumPy's, and PyTorch's on the CPU and on `device`. All are put back afterwards.
    Blocks may be nested. Only one thread is inside at a time.

    No `seed` is for code that seldom draws. Then only the main thread puts the generators back, since a worker that
    did would undo what the rest of the program drew meanwhile.
    """
    backend = torch.get_device_module(device) if device and device.type in ("cuda", "mps", "xpu") else None
    backend = backend if backend and backend.is_available() else None
    with _lock, ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in ("cpu", device.type) if device and backend else ("cpu",):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if seed is not None or threading.current_thread() is threading.main_thread():
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if backend:
                stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed % 2**32)  # noqa: NPY002
            torch.default_generator.manual_seed(seed % 2**64)
            if backend:
                backend.set_rng_state(torch.Generator(device).manual_seed(seed % 2**64).get_state(), device)
        yield


@contextmanager
def full_float32() -> Iterator[None]:
    """Within the block, float32 products are not rounded to TF32 or bfloat16, as recent GPUs' convolutions are."""
    backends: Any = torch.backends
    with _lock, ExitStack() as stack:
        # The older switches cannot be read once a program has set the newer ones.
        with suppress(RuntimeError):
            if backends.cudnn.allow_tf32:
                stack.callback(setattr, backends.cudnn, "allow_tf32", True)
                backends.cudnn.allow_tf32 = False
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        cudnn, mkldnn = backends.cudnn, backends.mkldnn
        for kernels in (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn):
            if kernels.fp32_precision in ("tf32", "bf16"):
                stack.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
                kernels.fp32_precision = "ieee"
        yield
