"""A second device for tests: tensors that hold real values, say that they are on "meta", and refuse mixed devices."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten


class Far(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        made = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        made.real_values = values
        return made

    def __getitem__(self, key):
        """PyTorch would turn a list into a true meta tensor, which has no values to index by."""
        parts = key if isinstance(key, tuple) else (key,)
        return super().__getitem__(
            tuple(torch.tensor(part) if isinstance(part, list) else part for part in parts)
        )

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("used outside SecondDevice")


class SecondDevice(TorchDispatchMode):
    """Within it, DEVICE works. Without `double`, it refuses float64 as Apple's GPU does."""

    def __init__(self, double=True):
        super().__init__()
        self.double = double

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        far = any(isinstance(tensor, Far) for tensor in tensors)
        may_mix = func in (aten.copy_.default, aten.index.Tensor) and isinstance(args[0], Far)
        if far and not may_mix and any(tensor.ndim and not isinstance(tensor, Far) for tensor in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        if kwargs.get("device") is not None:
            far, kwargs["device"] = torch.device(kwargs["device"]) == DEVICE, torch.device("cpu")
        plain_args, plain_kwargs = tree_map_only(Far, lambda tensor: tensor.real_values, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if not far:
            return result
        if plain_args and result is plain_args[0] and func._schema.is_mutable:
            return args[0]
        if not self.double and getattr(result, "dtype", None) == torch.float64:
            raise TypeError("Cannot convert a tensor to float64: this device does not support it")
        return tree_map_only(torch.Tensor, Far, result)
