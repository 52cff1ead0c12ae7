"""The error of a failing item says where in the batch it is."""

import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import FAILURE, ROOT

import jaxsplice as js

SOURCE = """
void check(float x) { if (x < 0) throw js::Error("saw %g", x); }
void scalar(float k, float x, float& y) { check(x); y = k * x; }
void array(js::In<float, 1> k, float x, float& y) { check(x); y = k(0) * x; }
void context(js::Context&, float k, float x, float& y) { scalar(k, x, y); }
void whole(float k, js::In<float, 1> x, js::Out<float, 1>) { for (float v : x) check(k * v); }
struct Box { void get(float k, float x, float& y) const { scalar(k, x, y); } };
"""


def on_host(k, x):
    if x < 0:
        raise ValueError(f"saw {x:g}")
    return k * x


@pytest.fixture(scope="module")
def lib():
    return js.native(
        SOURCE,
        *(f"{name}(k: f32, x: f32) -> f32" for name in ["scalar", "context", "Box.get"]),
        "array(k: f32[1], x: f32) -> f32",
        "whole(k: f32, x: f32[...]) -> f32[...]",
        "class Box()",
    )


@pytest.fixture(params=["scalar", "array", "context", "method", "host"])
def op(request, lib):
    return {
        "scalar": lib.scalar,
        "array": lambda k, x: lib.array(jnp.asarray(k)[..., None], x),
        "context": lib.context,
        "method": lib.Box().get,
        "host": js.host("(k: f32, x: f32) -> f32")(on_host),
    }[request.param]


def bad_at(shape, index):
    return jnp.ones(shape).at[index].set(-1)


def first_line(function, *args):
    with pytest.raises(FAILURE) as caught:
        jax.block_until_ready(function(*args))
    return str(caught.value).splitlines()[0]


def test_the_index_is_that_of_the_users_batch(op):
    def at(index):
        return f"saw -1 (at index {index} of the batch)"

    assert first_line(op, 1.0, -1.0).endswith("saw -1")
    assert at(0) in first_line(op, 1.0, bad_at(1, 0))
    assert at(1234) in first_line(op, 1.0, bad_at(2000, 1234))
    assert at((1, 0, 2)) in first_line(op, 1.0, bad_at((2, 1, 3), (1, 0, 2)))
    assert at((2, 0)) in first_line(op, jnp.ones(5), bad_at((4, 1), (2, 0)))
    crossed = jax.vmap(jax.vmap(op, (None, 0)), (0, None))
    assert at((0, 3)) in first_line(crossed, jnp.ones(2), bad_at(5, 3))
    columns = jax.vmap(op, (None, 1))
    assert at((2, 1)) in first_line(columns, 1.0, bad_at((4, 3), (1, 2)))


def test_on_threads_the_message_and_the_index_are_of_one_item(lib):
    x = jnp.arange(4_000_000.0)
    for start in (777_777, 300, 999_999):
        line = first_line(lib.scalar, 1.0, jnp.where(x >= start, -(x % 1000) - 1, x))
        index = int(line.partition("at index ")[2].split()[0])
        assert index >= start
        assert f"saw {-(index % 1000) - 1} " in line


def test_a_function_that_sees_the_batch_has_no_failing_item(lib):
    assert first_line(lib.whole, 1.0, bad_at(4, 2)).endswith("saw -1")
    inner_loop = jax.vmap(jax.vmap(lib.whole, (0, None)), (None, 0))
    assert first_line(inner_loop, bad_at(3, 1), jnp.ones(2)).endswith("saw -1")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the file holds x86-64 code")
def test_a_library_that_does_not_count_its_items_gives_no_index():
    measure = js.load(ROOT / "tests/promises/0.1.0/kernels.jsl").measure
    assert "index" not in first_line(lambda x: measure(x, by=1.0, text=""), bad_at(4, 2))


@pytest.mark.several_devices
def test_an_index_in_a_shard_says_so(lib):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P("x"))
    x = jax.device_put(bad_at(8, np.array([1, 5])), rows)
    assert "'s shard of the batch)" in first_line(lib.scalar, 1.0, x)
