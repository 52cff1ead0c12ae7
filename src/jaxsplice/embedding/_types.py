"""The kinds of arrays that a table takes and passes around."""

from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

HostOrDeviceArray = np.ndarray | jax.Array
"""An array that is left where the user made it, in NumPy or in JAX, until a method takes it."""

IdsLike = jax.Array | ArrayLike | Sequence[object]
"""Integers or strings in any shape: one, nested lists, an array, or `Keys`."""

FloatsLike = jax.Array | ArrayLike
"""Real numbers in any shape: one, nested lists, or an array."""
