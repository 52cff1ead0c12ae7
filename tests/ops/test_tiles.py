"""Arguments that lack some batch axes, which the runtime copies a tile at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import FAILURE

import jaxsplice as js

SOURCE = """
#include <atomic>
#include <complex>
template <class T> void mix(T a, T b, T c, T& y) { y = a + b + b - c; }
void update(float& y, float x) { y += x; }
void checked(int32_t a, int32_t b, int32_t& y) {
  if ((y = a + b) < 0) throw std::domain_error("negative");
}
std::atomic<int> calls, longest;
void blocks(js::In<float, 3> a, js::In<float, 2> x, js::In<float, 1> w, js::In<int8_t, 1> k,
            js::Out<float, 2> y) {
  if (a.shape(0) != y.shape(0) || x.shape(0) != y.shape(0) || k.size() != y.shape(0)) throw "sizes";
  ++calls;
  const float* entry = a.data();
  for (int64_t b = 0; b < y.shape(0); ++b) {
    for (int64_t i = 0; i < y.shape(1); ++i) {
      y(b, i) = w(i) + k(b);
      for (int64_t j = 0; j < x.shape(1); ++j) y(b, i) += *entry++ * x(b, j);
    }
  }
}
void count(int32_t, int32_t& y) { y = calls.exchange(0); }
struct Sink {
  void push(js::In<float, 3> a, js::In<float, 1> x, js::Out<int32_t, 1> y) {
    for (int32_t& each : y) each = a.shape(0);
  }
};
"""


@functools.cache
def library():
    return js.native(
        SOURCE,
        "mix(a: T, b: T, c: T) -> T",
        "update(y: f32, x: f32) -> y",
        "checked(a: i32, b: i32) -> i32",
        "blocks(a: f32[..., m, n], x: f32[..., n], w: f32[m], k: i8[...]) -> f32[..., m]",
        "count(when: i32) -> i32",
        "class Sink()",
        "Sink.push(a: f32[..., m, n], x: f32[...]) -> i32[...]",
        types={"T": ["i8", "i16", "f32", "f64", "c128"]},
    )


def batches(seed, count, arguments):
    """Batches with short and long axes, and for each argument the axes that it has."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        shape = random.choice([1, 2, 3, 5, 17], random.integers(1, 4)).tolist()
        shape.insert(random.integers(len(shape) + 1), int(random.choice([7, 255, 300, 1500])))
        yield (
            random,
            [np.where(random.random(len(shape)) < 0.6, shape, 1) for _ in range(arguments)],
        )


@pytest.mark.parametrize("dtype", ["i1", "i2", "f4", "f8", "c16"])
def test_scalars_broadcast_as_in_numpy(dtype, x64):
    for random, shapes in batches(0, 25, 3):
        a, b, c = (random.integers(30, size=shape).astype(dtype) for shape in shapes)
        for _ in range(2):  # The second call knows the cost, and may use threads.
            np.testing.assert_array_equal(library().mix(a, b, c), a + b + b - c, str(shapes))


def test_in_place_with_short_runs():
    y, x = np.arange(30_000, dtype="f4").reshape(-1, 3), np.arange(10_000, dtype="f4")[:, None]
    np.testing.assert_array_equal(library().update(y, x), y + x)


def test_the_first_failing_item_is_named():
    a = np.ones((400_000, 1), np.int32)
    a[[150_001, 200_100, 399_999]] = -1
    for _ in range(3):
        with pytest.raises(FAILURE, match=r"negative \(at index \(150001, 2\)"):
            library().checked(a, np.array([2, 1, 0], np.int32)).block_until_ready()


def expected(a, x, w, k):
    return (a * x[..., None, :]).sum(-1) + w + k[..., None]


@pytest.mark.parametrize(("m", "n"), [(2, 3), (40, 30), (3, 0)])
def test_a_function_of_the_batch_sees_contiguous_views(m, n):
    for random, shapes in batches(1, 20, 4):
        if m * n * np.prod(np.max(shapes, 0)) > 2e7:
            continue
        cores = [(m, n), (n,), (m,), ()]
        a, x, w, k = (random.integers(5, size=(*s, *c)) for s, c in zip(shapes, cores, strict=True))
        found = library().blocks(a.astype("f4"), x.astype("f4"), w.astype("f4"), k.astype("i1"))
        np.testing.assert_array_equal(found, expected(a, x, w, k), str(shapes))


def arguments(items, size):
    random = np.random.default_rng(2)
    a, x, w = (random.integers(5, size=s).astype("f4") for s in [(size, size), (items, size), size])
    return a, x, w, np.ones(items, "i1")


@pytest.mark.parametrize(("size", "calls"), [(2, 1), (64, 64), (300, 1024)])
def test_a_shared_argument_is_not_copied_for_each_item(size, calls):
    lib, given = library(), arguments(1024, size)
    compiled = jax.jit(lambda *xs: lib.blocks(*xs)).lower(*given).compile()
    assert compiled.memory_analysis().temp_size_in_bytes == 0
    lib.count(0).block_until_ready()
    np.testing.assert_array_equal(compiled(*given), given[1] @ given[0].T + given[2] + 1)
    assert lib.count(0) == calls


def test_a_method_still_gets_its_batch_in_one_call():
    assert set(library().Sink().push(jnp.ones((64, 64)), jnp.ones(100)).tolist()) == {100}


def test_a_shared_argument_on_shards_and_in_an_export():
    lib, (a, x, w, k) = library(), arguments(402, 64)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P("x"))
    np.testing.assert_array_equal(
        lib.blocks(a, jax.device_put(x, rows), w, k), expected(a, x, w, k)
    )
    (b,) = jax.export.symbolic_shape("b")
    types = a, jax.ShapeDtypeStruct((b, 64), x.dtype), w, jax.ShapeDtypeStruct((b,), k.dtype)
    export = jax.export.export(
        jax.jit(lambda *xs: lib.blocks(*xs)), disabled_checks=js.export_checks()
    )
    np.testing.assert_array_equal(
        js.relink(export(*types), lib).call(a, x, w, k), expected(a, x, w, k)
    )
