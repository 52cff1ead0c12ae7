"""A weakly typed integer adapts to an argument's type only if it fits."""

import jax
import jax.numpy as jnp
import pytest

import jaxsplice as js

WAYS = {
    "eager": lambda op, x: op(x),
    "keyword": lambda op, x: op(x=x),
    "mapped": lambda op, x: jax.vmap(op)(jnp.broadcast_to(x, (1, *jnp.shape(x)))),
    "mapped in jit": lambda op, x: (lambda xs: jax.jit(lambda: jax.vmap(op)(xs))())(
        jnp.broadcast_to(x, (1, *jnp.shape(x)))
    ),
    "closed over": lambda op, x: jax.jit(lambda: op(x))(),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize(
    ("dtype", "fits", "outside"),
    [("u8", 255, 256), ("i8", -128, -129), ("u32", 0, -1), ("f16", 2048, 70000)],
)
def test_only_a_value_that_fits_adapts(way, dtype, fits, outside):
    op = js.host(f"same(x: {dtype}) -> {dtype}")(lambda x: x)
    for make in (int, jnp.asarray, lambda n: jnp.where(jnp.arange(3) == 1, n, 0)):
        assert int(way(op, make(fits)).sum()) == fits
        with pytest.raises(js.SignatureError, match=f"'x' .* {outside}, which does not fit"):
            way(op, make(outside))


def test_a_64_bit_value(x64):
    op = js.host("same(x: i32) -> i32")(lambda x: x)
    assert op(jnp.asarray(2**31 - 1)) == 2**31 - 1
    with pytest.raises(js.SignatureError, match="does not fit in int32"):
        op(jnp.asarray(2**31))


def test_the_chosen_variant_decides():
    op = js.host("add(x: T, y: T) -> T", types={"T": ["u8", "i32"]})(lambda x, y: x + y)
    assert op(jnp.int32(1), jnp.asarray(300)) == 301
    with pytest.raises(js.SignatureError, match="'y' is 300"):
        op(jnp.uint8(1), jnp.asarray(300))


@pytest.mark.parametrize("dtype", ["bf16", "f32", "c64"])
def test_an_integer_does_not_become_infinite(dtype):
    op = js.host(f"same(x: {dtype}) -> {dtype}")(lambda x: x)
    assert op(2**100) == 2.0**100
    with pytest.raises(js.SignatureError, match="does not fit"):
        op(2**130)


def test_what_a_rule_returns_must_fit():
    op = js.host("count(x: f32) -> u8")(lambda x: 255)
    op.def_vmap(lambda size, batched, x: (255, False))
    assert op(jnp.ones(2)).tolist() == [255, 255]
    op.def_vmap(lambda size, batched, x: (256, False))
    with pytest.raises(js.SignatureError, match=r"def_vmap rule returned 256 .* fit in uint8"):
        op(jnp.ones(2))
