"""A call never reads the caller's NumPy array after it has returned."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import HEAVY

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


SEEN = []
RECORD = jax.jit(lambda x: js.tap(SEEN.append, x))
PRODUCT = js.jit(jnp.multiply)
WITH_STATICS = js.jit(lambda first, x, last: x + 0, static_argnums=(0, 2))


def tapped_under_vmap(x):
    SEEN.clear()
    jax.vmap(RECORD)(x)
    return SEEN


def stored(x):
    table = embedding.Table(x.shape[1])
    table.insert(np.arange(len(x)), x)
    return table.lookup(np.arange(len(x)))


CALLS = {
    "op": COPY,
    "read-only view": lambda x: COPY(read_only(x)),
    "vmap": lambda x: jax.vmap(lambda _: COPY(x))(jnp.arange(2)),
    "mapped by vmap": jax.vmap(COPY),
    "js.jit": js.jit(lambda x: x + 0),
    "js.jit in a tree": lambda x: js.jit(lambda *, tree: COPY(tree["x"]))(tree={"x": x}),
    "js.jit with static arguments": lambda x: WITH_STATICS("a", x, last="b"),
    "js.jit under vmap": jax.vmap(js.jit(lambda x: x + 0)),
    "js.jit under two vmaps": jax.vmap(jax.vmap(lambda x: WITH_STATICS("a", x, last="b")), 1),
    "js.jit under vjp": lambda x: jax.vjp(lambda w: PRODUCT(w, x), jnp.ones(x.shape))[1](
        jnp.ones(x.shape)
    )[0],
    "tap": tapped,
    "tap in jax.jit under vmap": tapped_under_vmap,
    "table": stored,
}


@pytest.mark.parametrize("rows", [4, 2000])
@pytest.mark.parametrize("call", CALLS)
def test_the_array_may_be_reused_at_once(call, rows):
    for _ in range(2):  # The second call compiles nothing.
        x = aligned(rows, 16)
        busy(jnp.eye(HEAVY))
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


@jax.tree_util.register_pytree_node_class
class Settings:
    """Hashed by identity, and with more to it than its leaves."""

    def __init__(self, table, scale=1):
        self.table, self.scale = table, scale

    def tree_flatten(self):
        return (self.table,), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


@pytest.mark.parametrize(
    ("options", "by_name"),
    [
        ({"static_argnums": 1}, False),
        ({"static_argnums": 1}, True),
        ({"static_argnums": [-1]}, False),
        ({"static_argnames": "settings"}, False),
        ({"static_argnames": ["settings"]}, True),
    ],
)
def test_a_static_argument_is_not_rebuilt_with_the_arrays(options, by_name):
    settings, seen = Settings(np.ones(1), scale=5), []
    scaled = js.jit(lambda x, settings: (seen.append(settings), settings.scale * x)[1], **options)
    for _ in range(2):
        x = np.ones(1)
        assert (scaled(x, settings=settings) if by_name else scaled(x, settings)) == 5
    assert seen == [settings]


def test_a_mask_is_refused_and_a_constant_is_not_repeated():
    with pytest.raises(ValueError, match="masked arrays"):
        PRODUCT(np.ma.array([1.0, 2.0], mask=[0, 1]), 1.0)
    table = np.arange(9, dtype=np.float32)
    assert len(jax.make_jaxpr(lambda x: PRODUCT(PRODUCT(x, table), table))(1.0).consts) == 1
