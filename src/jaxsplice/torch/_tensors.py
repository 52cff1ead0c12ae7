"""Between NumPy's arrays and types, and PyTorch's."""

import threading

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from jaxsplice._errors import Error
from jaxsplice._signature.types import BY_NUMPY

TORCH_TYPES: dict[np.dtype, torch.dtype] = {each: getattr(torch, each.name) for each in BY_NUMPY}
_NUMPY_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

turn = threading.RLock()
"""Held while a user's PyTorch code runs. Its forward mode has one state for the whole process, and
a module holds the parameters of one call at a time."""


def numpy_type(title: str, tensor: Tensor) -> np.dtype:
    if tensor.dtype not in _NUMPY_TYPES or tensor.layout != torch.strided:
        raise Error(
            f"{title}: a tensor of {tensor.dtype} and {tensor.layout} cannot become a JAX array."
            " Convert it with .float() or .to_dense()"
        )
    return _NUMPY_TYPES[tensor.dtype]


def as_tensor(array: np.ndarray) -> Tensor:
    """Shares the array's memory."""
    if array.dtype.type is ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_array(tensor: Tensor) -> np.ndarray:
    """Shares the tensor's memory where it can."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(_BFLOAT16)
    return tensor.numpy(force=True)
