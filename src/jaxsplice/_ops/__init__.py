"""Ops and their primitives: batching, derivatives, sharding and lowering."""

from jaxsplice._ops import differentiation, primitive  # noqa: F401  (they register rules with JAX)
from jaxsplice._ops.op import Op

__all__ = ["Op"]
