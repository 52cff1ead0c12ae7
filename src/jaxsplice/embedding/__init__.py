"""Embedding tables that grow with their keys and train inside a jitted step.

Example:
    >>> from jaxsplice import embedding
    >>> table = embedding.Table(2, optimizer=embedding.SGD(1.0), initializer=embedding.Zeros())
    >>> table.apply_gradients(["cat", "cat"], np.ones((2, 2)))
    >>> table.lookup("cat")
    Array([-2., -2.], dtype=float32)
"""

from jaxsplice.embedding._bags import Bags
from jaxsplice.embedding._checkpoint.manifest import CheckpointError
from jaxsplice.embedding._collection import Collection
from jaxsplice.embedding._initializers import Normal, Uniform, Zeros
from jaxsplice.embedding._keys import Keys, keys
from jaxsplice.embedding._optimizers import SGD, Adagrad, Adam, RowwiseAdagrad
from jaxsplice.embedding._table import Table

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Bags",
    "CheckpointError",
    "Collection",
    "Keys",
    "Normal",
    "RowwiseAdagrad",
    "Table",
    "Uniform",
    "Zeros",
    "keys",
]
