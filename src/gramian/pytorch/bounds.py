"""Check indices and probabilities before a GPU does.

On a CPU, a token id outside its table raises an error. On a GPU it trips an assertion, after which the process cannot
use the device again, and the user's own model is lost with it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def within_bounds(device: torch.device) -> AbstractContextManager[object]:
    """Within the block, values that would be fatal to this device raise an ordinary error."""
    return nullcontext() if device.type in ("cpu", "meta") else Bounds()


class Bounds(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if rule := _table_first if func is torch.embedding else _RULES.get(getattr(func, "__name__", "")):
            rule(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _require(values: Any, low: int, high: int, what: str, ignored: int | None = None) -> None:
    if not isinstance(values, Tensor) or torch._C._functorch.is_functorch_wrapped_tensor(values):
        return
    inside = (values >= low) & (values <= high)
    if not (inside := inside if ignored is None else inside | (values == ignored)).all():
        raise IndexError(f"{what} is {values[~inside][0].item():g}, but must be from {low} to {high}.")


def _ids(first: Tensor, second: Tensor, *_: Any, **__: Any) -> None:
    ids, table = (second, first) if first.is_floating_point() else (first, second)  # a bag takes both orders
    if not ids.is_floating_point():
        _require(ids, 0, len(table) - 1, "A token id")


def _table_first(weight: Tensor, indices: Tensor, *_: Any, **__: Any) -> None:
    _ids(indices, weight)


def _classes(input: Tensor, target: Tensor, *_: Any, ignore_index: int = -100, **__: Any) -> None:
    if not target.is_floating_point():
        _require(target, 0, input.shape[min(input.ndim - 1, 1)] - 1, "A label", ignore_index)


def _probabilities(input: Tensor, target: Tensor, *_: Any, **__: Any) -> None:
    _require(input, 0, 1, "A probability")
    _require(target, 0, 1, "A label")


def _one_hot(input: Tensor, num_classes: int = -1) -> None:
    _require(input, 0, int(input.max()) if num_classes < 0 else num_classes - 1, "A class")


def _along(input: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> None:
    _require(index, 0, (input.shape or (1,))[dim] - 1, "An index")


def _item(tensor: Tensor, key: Any) -> None:
    """Only the indices before any mask, ellipsis or new axis."""
    for side, part in zip(tensor.shape, key if isinstance(key, tuple) else (key,), strict=False):
        if isinstance(part, Tensor) and part.dtype in (torch.int32, torch.int64):
            _require(part, -side, side - 1, "An index")
        elif not isinstance(part, int | slice):
            return


_RULES: dict[str, Callable[..., None]] = {
    "embedding": _ids,
    "embedding_bag": _ids,
    "cross_entropy": _classes,
    "nll_loss": _classes,
    "gather": _along,
    "index_select": _along,
    "scatter": _along,
    "scatter_": _along,
    "binary_cross_entropy": _probabilities,
    "one_hot": _one_hot,
    "__getitem__": _item,
}
