"""Host code in a GPU program."""

import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cuda_support import kernels

import jaxsplice as js
from jaxsplice import embedding

FAILURE = (jax.errors.JaxRuntimeError, ValueError)
X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def test_cpu_kernels():
    np.testing.assert_array_equal(kernels().running_total(X), X.cumsum(-1))
    assert kernels().rotate(1 + 2j) == -2 + 1j
    assert kernels().running_total(jnp.ones((0, 3))).shape == (0, 3)


def test_one_kernel_with_many_shapes():
    """The handler remembers the plans of recent calls, and has fewer slots than this has pairs."""
    arrays = [np.ones((rows, 2), np.float32) for rows in range(1, 100)]
    found = jax.jit(lambda arrays: [*map(kernels().running_total, arrays)])(arrays)
    for y, x in zip(found, arrays, strict=True):
        np.testing.assert_array_equal(y, x.cumsum(-1))


def test_a_cpu_kernel_has_threads():
    assert kernels().threads_used(0.0) == len(os.sched_getaffinity(0))


def test_a_host_op_between_device_kernels():
    @js.host("(m: f32[..., r, c].F, y: f32[...]) -> (y, i32[..., r])")
    def summary(m, y):
        return y + m.sum((-2, -1)), m.argmax(-1)

    @jax.jit
    def f(x):
        y, where = summary(kernels().blend(-1.0, x), jnp.ones(2))
        return kernels().blend(2.0, y), where

    y, where = f(X)
    np.testing.assert_array_equal(y, 2 * (1 - X.sum((1, 2))))
    np.testing.assert_array_equal(where, np.zeros((2, 3)))


def test_sizes_that_outgrow_the_pinned_memory():
    negate = js.host("(x: f32[n]) -> f32[n]")(np.negative)
    for size in (3, 100_000, 5, 300_000):
        x = np.arange(size, dtype=np.float32)
        np.testing.assert_array_equal(negate(x), -x)


def test_a_python_failure_names_the_op():
    @js.host("(x: f32) -> f32")
    def refuse(x):
        raise KeyError("no such thing")

    with pytest.raises(FAILURE, match=r"(?s)refuse: .*no such thing"):
        refuse(1.0).block_until_ready()


def test_taps_and_a_python_resource_keep_their_order():
    seen = []

    @js.resource
    class Log:
        @js.method("(x: f32)")
        def write(self, x):
            seen.append(("write", float(x)))

    @js.jit
    def f(log, x):
        y = js.tap(lambda: seen.append("through"), through=x * 2)
        log.write(y.sum())
        js.tap(lambda v: seen.append(("tap", float(v))), y.max(), after=y + 1)
        return y

    np.testing.assert_array_equal(f(Log(), X), 2 * X)
    js.sync()
    assert seen == ["through", ("write", 2 * X.sum()), ("tap", 46)]


def counting_closes():
    closed = []

    @js.resource
    class Five:
        @js.method("() -> f32", const=True)
        def read(self):
            return 5

        def close(self):
            closed.append(1)

    return Five, closed


def test_sync_frees_an_object_right_after_an_eager_call():
    make, closed = counting_closes()
    for count in range(1, 1001):
        assert make().read() == 5
        js.sync()
        assert len(closed) == count


def test_sync_alone_frees_an_object_whose_handle_was_a_programs_argument():
    """A thread of JAX's ends the copy. Unless asked, JAX keeps the array until its next call."""
    make, closed = counting_closes()
    read = js.jit(lambda five: five.read())
    for count in range(1, 21):
        result = read(make())
        deadline = time.monotonic() + 30
        while len(closed) < count and time.monotonic() < deadline:
            js.sync()
        assert len(closed) == count
        assert result == 5  # Only now, as this is a call.


def test_an_embedding_table():
    table = embedding.Table(4, optimizer=embedding.SGD(1.0), key_dtype="int32")
    ids = jnp.array([7, 9, 11])
    table.insert(ids, X[0])
    table.apply_gradients(ids, X[1])
    np.testing.assert_array_equal(jax.jit(table.lookup)(ids), X[0] - X[1])


@pytest.mark.several_devices
def test_all_devices_fail_together_and_none_hangs():
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    x = jax.device_put(jnp.arange(2.0 * mesh.size), jax.NamedSharding(mesh, jax.P("x")))
    seen = []

    def check(total):
        seen.append(float(total))
        if total > 0:
            raise ValueError("too large")

    step = js.jit(lambda x: js.tap(check, x.sum(), through=x * 2))
    with pytest.raises(FAILURE, match="too large"):
        step(x)
        js.sync()
    np.testing.assert_array_equal(step(-x), -2 * x)
    js.sync()
    assert seen == [x.sum(), -x.sum()]
