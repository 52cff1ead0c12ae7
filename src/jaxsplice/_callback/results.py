"""Matches what a callback returned to its results, by their leaves."""

import contextlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxsplice._errors import Error
from jaxsplice._kernels.views import Checker, convert
from jaxsplice._signature import Signature
from jaxsplice._signature.types import BY_NUMPY


def carrier(dtype: np.dtype) -> np.dtype:
    """The type in which values reach the runtime. Signatures lack such types as float8 and int4."""
    if dtype in BY_NUMPY:
        return dtype
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32)
    return np.dtype(np.int8) if jnp.issubdtype(dtype, jnp.integer) else dtype


def store_leaves(returned: object, wanted: PyTreeDef, results: Sequence[np.ndarray]) -> None:
    """Converts the leaves of `returned`, and copies them into `results`."""
    leaves = jax.tree.leaves(returned)
    if list(map(np.shape, leaves)) != [result.shape for result in results]:
        with contextlib.suppress(ValueError, TypeError):  # A list of numbers may be one array.
            leaves = wanted.flatten_up_to(returned)
    if len(leaves) != len(results):
        raise Error(f"the function returned {len(leaves)} arrays, not {len(results)}")
    for index, (leaf, result) in enumerate(zip(leaves, results, strict=True)):
        if result.dtype == bool and getattr(leaf, "dtype", None) == jax.dtypes.float0:
            leaf = np.zeros(leaf.shape, bool)
        elif hasattr(leaf, "dtype"):
            leaf = np.asarray(leaf)
            # NumPy's own types that signatures lack, such as longdouble, convert as they are.
            leaf = leaf if leaf.dtype.isbuiltin == 1 else leaf.astype(carrier(leaf.dtype))
            if jax.dtypes.canonicalize_dtype(leaf.dtype) == result.dtype:
                leaf = leaf.astype(result.dtype, copy=False)  # Integers wrap, as JAX has them do.
        np.copyto(result, convert(leaf, result, f"result {index}"), casting="unsafe")


class LeafChecker(Checker):
    """What the runtime calls, unless the callback returned exactly the arrays that it expects."""

    def __init__(self, signature: Signature, wanted: PyTreeDef) -> None:
        super().__init__(signature, out=False)
        self.wanted = wanted

    def store(self, returned: object, results: tuple[np.ndarray, ...]) -> None:
        store_leaves(returned, self.wanted, results)
