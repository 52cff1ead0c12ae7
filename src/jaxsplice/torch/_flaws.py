"""Which of PyTorch's derivatives are wrong, and from which order. Each is replaced or refused."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from jaxsplice._errors import Error
from jaxsplice.torch import _formulas
from jaxsplice.torch._autograd import WEIGHT_NORM, marked_once, nodes_behind


@dataclass(frozen=True)
class _Flaw:
    formula: Callable[..., object]
    passes: float = math.inf  # It shows from this many passes of differentiation,
    forward: bool = False  # or in any forward pass.


def _spellings(name: str) -> list[Callable[..., object]]:
    homes = torch, torch.linalg, torch.special, Tensor
    return [getattr(home, name) for home in homes if hasattr(home, name)]


_FLAWS: dict[Callable[..., object], list[_Flaw]] = {
    function: flaws  # The first that shows is taken.
    for functions, *flaws in [
        ([functional.layer_norm, torch.layer_norm], _Flaw(_formulas.layer_norm, 3)),
        ([functional.batch_norm], _Flaw(_formulas.batch_norm, 3)),
        ([functional.instance_norm], _Flaw(_formulas.instance_norm, 3)),
        ([WEIGHT_NORM], _Flaw(_formulas.weight_norm, 2, forward=True)),
        (_spellings("det"), _Flaw(_formulas.det, 3), _Flaw(_formulas.det_if_singular, 1)),
        (_spellings("logcumsumexp"), _Flaw(_formulas.logcumsumexp, 2)),
        (_spellings("sinc"), _Flaw(_formulas.sinc, 2)),
        (_spellings("cholesky_inverse"), _Flaw(_formulas.cholesky_inverse, forward=True)),
        (_spellings("triangular_solve"), _Flaw(_formulas.triangular_solve, forward=True)),
        (_spellings("scatter_reduce"), _Flaw(_formulas.scatter_reduce, forward=True)),
        ([Tensor.scatter_reduce_], _Flaw(_formulas.scatter_reduce_, forward=True)),
        ([functional.embedding], _Flaw(_formulas.embedding, forward=True)),
    ]
    for function in functions
}

# How a node's name begins in PyTorch's graph: its operator, and the passes from which it is wrong.
_NODES = {
    "NativeLayerNorm": ("layer_norm", 3),
    "NativeBatchNorm": ("batch_norm or instance_norm", 3),
    "WeightNorm": ("weight_norm", 2),
    "LinalgDet": ("det", 3),
    "Logcumsumexp": ("logcumsumexp", 2),
    "Sinc": ("sinc", 2),
    "SpecialI1": ("i1", 3),
    "I0": ("i0", 4),
}


def has_wrong_gradient(function: Callable[..., object]) -> bool:
    return sound(function, passes=1, forward=False) is not function


def sound(function: Callable[..., object], passes: int, forward: bool) -> Callable[..., object]:
    """The function itself, or a formula for it if PyTorch would differentiate it wrongly."""
    for flaw in _FLAWS.get(function, ()):
        if passes >= flaw.passes or (forward and flaw.forward):
            return flaw.formula
    return function


def check_graph(tensors: Iterable[Tensor], passes: int) -> None:
    """Refuses what `sound` has not replaced, such as an operator in TorchScript."""
    if passes < 2:
        return
    wrong = tuple(start for start, (_, least) in _NODES.items() if passes >= least)
    for node in nodes_behind(tensors):
        if once := marked_once(node):  # `torch.func` would take its derivative for zero.
            raise Error(f"{once} is marked once_differentiable, so it has no derivative")
        if node.name().startswith(wrong):
            name = next(_NODES[start][0] for start in wrong if node.name().startswith(start))
            raise Error(
                f"PyTorch's derivative of {name} can be wrong at this order, and this call of it"
                " cannot be replaced. Write it in simpler operators"
            )
