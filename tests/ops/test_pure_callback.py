"""js.pure_callback, side by side with JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import FAILURE

import jaxsplice as js

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
both = pytest.mark.parametrize("pure_callback", [jax.pure_callback, js.pure_callback])


def same(program, *args):
    ours, theirs = program(js.pure_callback)(*args), program(jax.pure_callback)(*args)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), ours, theirs)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_pytrees_keywords_and_numbers(wrap):
    def callback(tree, k, *, flag, scale):
        a, b = np.asarray(tree["a"]), np.asarray(tree["b"][0])
        return {
            "sum": (a * np.asarray(scale)).sum(0),
            "rest": [b + np.asarray(k), ~np.asarray(flag)],
        }

    def program(pure_callback):
        def f(x):
            wanted = {"sum": x[0], "rest": [jnp.zeros(2, int), jax.ShapeDtypeStruct((), bool)]}
            tree = {"a": x, "b": (np.arange(2), None)}
            return pure_callback(callback, wanted, tree, 3, flag=True, scale=0.5)

        return wrap(f)

    same(program, X)


@pytest.mark.parametrize(
    "method",
    ["sequential", "sequential_unrolled", "expand_dims", "broadcast_all", "legacy_vectorized"],
)
def test_every_vmap_method_shows_the_same_shapes(method):
    seen = {}

    def program(pure_callback):
        def add(x, y):
            seen.setdefault(pure_callback, []).append((x.shape, y.shape))
            return np.asarray(x) + np.asarray(y)

        def f(x, y):
            return pure_callback(add, x, x, y, vmap_method=method)

        return jax.jit(jax.vmap(jax.vmap(f, (0, 0)), (1, None)))

    same(program, X.transpose(1, 0, 2), X[0])
    assert seen[js.pure_callback] == seen[jax.pure_callback]


def test_inside_custom_derivatives():
    def program(pure_callback):
        def host(function, x):
            return pure_callback(lambda x: function(np.asarray(x)), x, x, vmap_method="expand_dims")

        sin = jax.custom_jvp(lambda x: host(np.sin, x))
        sin.defjvp(lambda xs, dxs: (sin(*xs), host(np.cos, *xs) * dxs[0]))
        exp = jax.custom_vjp(lambda x: host(np.exp, x))
        exp.defvjp(lambda x: (exp(x), x), lambda x, g: (host(np.exp, x) * g,))
        return lambda x: (jax.jacfwd(sin)(x), jax.jit(jax.vmap(jax.grad(lambda x: exp(sin(x)))))(x))

    same(program, X[0, 0])


def test_a_type_that_signatures_lack():
    x = jnp.ones(3, jnp.float8_e4m3fn)
    same(lambda pure_callback: jax.jit(lambda x: pure_callback(lambda x: x, x, x)), x)


def test_the_function_owns_its_arrays():
    kept = []

    def callback(x):
        x += 1
        kept.append(x)
        return x

    x = jnp.zeros(3)
    np.testing.assert_array_equal(jax.jit(lambda x: js.pure_callback(callback, x, x) + x)(x), 1)
    assert type(kept[0]) is np.ndarray
    np.testing.assert_array_equal(kept[0], 1)


@both
def test_the_same_refusals(pure_callback):
    x = jnp.ones(3)

    def f(x, **options):
        return pure_callback(np.asarray, x, x, **options)

    with pytest.raises(NotImplementedError, match="vmap_method"):
        jax.vmap(f)(x)
    with pytest.raises(ValueError, match="vmap_method"):
        f(x, vmap_method="parallel")
    with pytest.raises(ValueError, match="JVP"):
        jax.jvp(f, (x,), (x,))
    with pytest.raises(ValueError, match="x64"):
        pure_callback(np.asarray, np.ones(3), x)
    with pytest.raises(FAILURE, match="shape"):
        jax.jit(lambda x: pure_callback(np.asarray, x[:2], x))(x).block_until_ready()
