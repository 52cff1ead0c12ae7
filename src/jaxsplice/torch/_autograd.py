"""What PyTorch's derivatives show only under private names. `_watcher` has the other such names."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.autograd.graph import Node

WEIGHT_NORM = torch._weight_norm
MAKE_DUAL = torch._make_dual  # Each use of forward mode begins with it.
READS_GRAD_FN = vars(torch._C.TensorBase)["grad_fn"].__get__
READS_REQUIRES_GRAD = vars(torch._C.TensorBase)["requires_grad"].__get__

_ONCE = torch.autograd.function.once_differentiable(id).__code__


def without_forward_mode() -> contextlib.AbstractContextManager[object]:
    return torch.autograd.forward_ad._set_fwd_grad_enabled(False)


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def was_written(tensor: Tensor) -> bool:
    return tensor._version > 0


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[Node]:
    """Each step of the backward pass from these tensors."""
    waiting = [each.grad_fn for each in tensors]
    seen: set[Node] = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            yield node


def marked_once(node: Node) -> str | None:
    """The name of the node's backward function, if that is marked `once_differentiable`."""
    cls = getattr(node, "_forward_cls", None)
    while isinstance(cls, type) and inspect.isfunction(backward := getattr(cls, "backward", None)):
        if backward.__code__ is _ONCE:
            return backward.__qualname__
        # `torch.func` wraps an `autograd.Function` in others, whose methods close over it.
        cls = inspect.getclosurevars(backward).nonlocals.get("autograd_function")
    return None
