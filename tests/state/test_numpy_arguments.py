"""A call never reads the caller's NumPy array after it has returned."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsplice as js
from jaxsplice import embedding

SLEEP = js.host("(x: f32[...]) -> f32[...]")(lambda x: (time.sleep(0.1), x)[1])
COPY = js.host("(x: f32[...]) -> f32[...]")(lambda x: x)


@jax.jit
def busy(m):
    """Keeps the device busy, so that the next program has not started when its call returns."""
    return SLEEP(m @ m)


def aligned(*shape, dtype=np.float32):
    """Ones, in memory that JAX would use without copying it."""
    memory = np.empty(np.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    array = np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % 64)
    array[...] = 1
    return array


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def tapped(x):
    seen = []
    js.tap(seen.append, x)
    return seen


def stored(x):
    table = embedding.Table(x.shape[1])
    table.insert(np.arange(len(x)), x)
    return table.lookup(np.arange(len(x)))


CALLS = {
    "op": COPY,
    "read-only view": lambda x: COPY(read_only(x)),
    "vmap": lambda x: jax.vmap(lambda _: COPY(x))(jnp.arange(2)),
    "js.jit": js.jit(lambda x: x + 0),
    "js.jit in a tree": lambda x: js.jit(lambda *, tree: COPY(tree["x"]))(tree={"x": x}),
    "tap": tapped,
    "table": stored,
}


@pytest.mark.parametrize("rows", [4, 2000])
@pytest.mark.parametrize("call", CALLS)
def test_the_array_may_be_reused_at_once(call, rows):
    for _ in range(2):  # The second call compiles nothing.
        x = aligned(rows, 16)
        busy(jnp.eye(200))
        result = CALLS[call](x)
        x[...] = 2
        js.sync()
        assert np.unique(result).tolist() == [1]


def test_a_backward_pass_updates_the_ids_that_were_looked_up():
    table, ids = embedding.Table(2, optimizer=embedding.SGD(1.0)), aligned(64, dtype=np.int32)
    before = table.embed(np.arange(3), 0.0)
    _, pullback = jax.vjp(lambda anchor: table.embed(ids, anchor).sum(), 0.0)
    ids[...] = 2
    pullback(1.0)
    table.step()
    np.testing.assert_allclose((before - table.lookup(np.arange(3)))[:, 0], [0, 64, 0], atol=1e-4)
