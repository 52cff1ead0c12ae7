"""Methods and taps in programs that span devices."""

import contextlib
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from resources import pushed
from sharding.meshes import FOUR, KINDS, assert_close, make_mesh, put, random, run, shard_shape
from support import run_python

import jaxsplice as js

P = jax.P
kinds = pytest.mark.parametrize("kind", KINDS)


@kinds
def test_methods_and_taps_run_once_in_order(Store, jit, kind):
    mesh, store, seen = make_mesh(kind, order=[2, 0, 3, 1], x=2, y=2), Store(), []

    @jit
    def step(store, x):
        store.push(x.sum())
        js.tap(lambda *values: seen.append([v.tolist() for v in values]), x, store.peek())
        jax.lax.scan(lambda _, i: (None, store.push(i)), None, jnp.arange(2))
        return store, x + store.peek()

    x, state, expected = np.arange(4, dtype=np.int32), 0, []
    sharded = put(mesh, x, ("x", "y"))
    for _ in range(3):
        store, sharded = step(store, sharded)
        expected.append([x.tolist(), pushed(x.sum(), state=state)])
        state = pushed(x.sum(), 0, 1, state=state)
        x = x + state
    js.sync()
    assert seen == expected
    np.testing.assert_array_equal(sharded, x)
    assert shard_shape(sharded) == (4 // mesh.size,)


def test_what_a_tap_gathers_stays_sharded_for_the_rest_of_the_program(jit):
    x, seen = put(make_mesh(x=2), random(4, 3), "x"), []

    @jit
    def step(x):
        hidden = jnp.sin(x)
        js.tap(seen.append, hidden)
        return jnp.cos(hidden)

    assert shard_shape(step(x)) == shard_shape(x)
    js.sync()
    assert_close(seen, [np.sin(x)])


@kinds
def test_a_backward_write_sees_the_whole_batch_once(Store, kind):
    mesh, store = make_mesh(kind, x=4), Store()
    ids, weights = np.arange(8, dtype=np.int32), random(8, 2)
    with jax.set_mesh(mesh):
        sharded = put(mesh, ids, "x")
        loss = jax.grad(lambda anchor, ids, w: (store.lookup(ids, anchor) * w).sum())
        jax.jit(loss)(0.0, sharded, put(mesh, weights, "x"))
        assert_close(store.lookup(sharded, 0.0), -0.1 * weights)


@kinds
@pytest.mark.parametrize("in_context", [False, True])
def test_the_work_that_feeds_a_tap_stays_sharded(kind, in_context):
    mesh, shapes = make_mesh(kind, x=4), []

    @js.host("(x: f32[...]) -> f32[...]")
    def work(x):
        shapes.append(x.shape)
        return x

    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        run(
            lambda x: js.tap(lambda y: shapes.append(y.shape), work(x + 1)),
            put(mesh, random(8), "x"),
        )
    js.sync()
    assert shapes == [(8 // mesh.size,)] * mesh.size + [(8,)]


def test_a_method_gathers_an_explicit_core_axis():
    @js.resource
    class Sum:
        @js.method("(x: f32[n]) -> f32")
        def of(self, x):
            return x.sum()

    assert Sum().of(put(make_mesh("explicit", x=4), np.arange(8, dtype="f"), "x")) == 28


def test_results_reach_every_device_bit_for_bit(x64):
    floats = [-0.0, np.nan, 1e-40, 6e-8]
    values = [np.array(floats, t) for t in ("f2", jnp.bfloat16, "f4", "f8", "c8")]
    values += [np.array([0, 1, -1, 2**40]).astype(t) for t in (bool, "i1", "i8")]

    @js.resource
    class Source:
        @js.method("() -> (f16[4], bf16[4], f32[4], f64[4], c64[4], bool[4], i8[4], i64[4])")
        def read(self):
            return tuple(values)

    everywhere = jax.NamedSharding(make_mesh(x=4), P())
    for found, value in zip(
        jax.jit(Source().read, out_shardings=everywhere)(), values, strict=True
    ):
        copies = [shard.data.tobytes() for shard in found.addressable_shards]
        assert copies == [value.tobytes()] * everywhere.num_devices


def test_reads_inside_shard_map_keep_their_place_among_writes(jit):
    @js.resource
    class Slow:
        value = 0

        @js.method("(x: i32)")
        def write(self, x):
            time.sleep(0.01)
            self.value = int(x)

        @js.method("(unused: i32) -> i32", const=True)
        def read(self, unused):
            return self.value

    @js.host("(x: i32) -> i32")
    def delay(x):
        time.sleep(0.01 * int(x))
        return x

    mesh, slow = make_mesh(x=4), Slow()
    read = jax.shard_map(
        lambda x: slow.read(delay(x)), mesh=mesh, in_specs=P("x"), out_specs=P("x")
    )

    def program(x):
        slow.write(1)
        first = read(x)
        slow.write(2)
        return first, read(x)

    first, second = jit(program)(put(mesh, np.arange(4, dtype=np.int32), "x"))
    jit(slow.write)(3)  # On one device, which finished its read long before the others.
    assert (first.tolist(), second.tolist()) == ([1] * 4, [2] * 4)


def test_a_shared_write_inside_shard_map_is_refused(Store):
    store = Store()
    write = jax.shard_map(store.push, mesh=make_mesh(x=4), in_specs=P(), out_specs=None)
    for function in (write, jax.jit(write)):
        with pytest.raises(js.Error, match=r"Store.push writes .*Store.per_device\(mesh, 'x'"):
            function(1)
    with pytest.raises(js.Error, match="per_device"):
        jax.pmap(store.push)(jnp.arange(jax.device_count()))
    assert store.peek() == 0


@pytest.mark.parametrize("held", [{"x", "y"}, pytest.param({"x"}, marks=FOUR)])
def test_a_tap_inside_shard_map_fires_for_each_shard(held):
    if len(held) == 1 and jax.__version_info__ < (0, 11):
        pytest.skip("a shard_map over some axes takes no ordered call before JAX 0.11")
    mesh, seen = make_mesh(x=2, y=2), []
    tap = jax.shard_map(
        lambda x: js.tap(lambda x: seen.append(x.shape), x, through=x),
        mesh=mesh,
        in_specs=P("x"),
        out_specs=P("x"),
        axis_names=held,
    )
    assert_close(jax.jit(tap)(random(4)), random(4))
    js.sync()
    assert seen == [(4 // mesh.shape["x"],)] * np.prod([mesh.shape[axis] for axis in held])


@kinds
@pytest.mark.several_devices
def test_a_tap_waits_for_every_shard_without_gathering(kind):
    events = []

    @js.host("(x: f32, label: i32) -> f32")
    def work(x, label):
        time.sleep(0.01 * float(x) * int(label == 0))
        events.append(int(label))
        return x

    def fire(label):
        time.sleep(0.02)
        events.append(label)

    def program(x):
        y = work(x, 0)
        js.tap(fire, "after", after=y)
        return work(js.tap(fire, "through", through=y), 1)

    mesh, x = make_mesh(kind, x=4), np.arange(4, dtype=np.float32)
    found, collectives = run(program, put(mesh, x, "x"))
    js.sync()
    assert events == [0] * 4 + ["after", "through"] + [1] * 4
    assert collectives == {"all-reduce"}  # Of a few bytes, between the taps.
    assert shard_shape(found) == (4 // mesh.size,)
    np.testing.assert_array_equal(found, x)


def test_a_failure_reaches_the_caller_and_leaves_no_device_waiting():
    run_python(
        """
        jax.config.update("jax_num_cpu_devices", 4)
        from sharding.meshes import make_mesh, put
        x = put(make_mesh("explicit", x=4), np.ones(4, "f"), "x")
        seen = []

        def check(x):
            seen.append(float(x[0]))
            if x[0] < 0:
                raise KeyError("negative")

        def step(x):
            return js.tap(check, x, through=x).sum()

        for jit in (jax.jit, js.jit):
            try:
                jit(step)(-x)
                js.sync()
            except Exception as error:
                assert "tap(check): KeyError: 'negative'" in str(error), error
            else:
                raise AssertionError("no failure")
            try:
                js.sync()
            except Exception:
                pass
            assert jit(step)(x) == 4
        assert seen == [-1, 1, -1, 1], seen
        """,
        timeout=30,
    )


@FOUR
def test_a_program_with_two_meshes(jit):
    x, seen = random(4, 4), []

    @jit
    def step(a, b):
        js.tap(seen.append, a + b)
        return a * b

    found = step(put(make_mesh(x=4), x, "x"), put(make_mesh(a=2, b=2), x, "a", "b"))
    js.sync()
    assert_close([found, seen], [x * x, [2 * x]])
