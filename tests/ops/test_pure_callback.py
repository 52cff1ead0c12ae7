"""js.pure_callback, side by side with JAX's."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import dispatch
from support import FAILURE

import jaxsplice as js

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
both = pytest.mark.parametrize("pure_callback", [jax.pure_callback, js.pure_callback])


@pytest.fixture(autouse=True)
def _forget_failures():
    """On a GPU, JAX would raise a failure of its own callback at every later `effects_barrier`."""
    yield
    dispatch.runtime_tokens.clear()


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


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_types_that_signatures_lack(wrap):
    small = jnp.array([1, -3, np.nan], jnp.float8_e4m3fn), jnp.array([-8, 7, 1], jnp.int4)
    seen = {}

    def program(pure_callback):
        def callback(*arrays):
            seen[pure_callback] = [each.dtype for each in arrays]
            return [np.asarray(each)[::-1] for each in arrays[:3]]

        def f(*args):
            wanted = (*small, jax.random.key_data(args[2]))
            return [each.astype(float) for each in pure_callback(callback, wanted, *args)]

        return wrap(f)

    arguments = *small, jax.random.key(3), np.zeros(2, jax.dtypes.float0)
    expected = [np.asarray(each)[::-1] for each in (*small, jax.random.key_data(arguments[2]))]
    for found, array in zip(program(js.pure_callback)(*arguments), expected, strict=True):
        np.testing.assert_array_equal(found, array.astype(np.float32), strict=True)
    # On a GPU JAX's own can give wrong 4-bit numbers, so only its types are compared.
    jax.block_until_ready(program(jax.pure_callback)(*arguments))
    assert seen[js.pure_callback] == seen[jax.pure_callback]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_result_may_be_the_tangent_of_an_integer(wrap):
    def program(pure_callback):
        def backward(n, g):
            nothing = np.zeros(n.shape, jax.dtypes.float0)
            return pure_callback(lambda n, g: (np.float32(n * g), nothing), (g, nothing), n, g)

        scale = jax.custom_vjp(lambda x, n: x * n)
        scale.defvjp(lambda x, n: (x * n, n), backward)
        return wrap(jax.grad(lambda x, n: scale(x, n).sum()))

    x, n = jnp.ones(3), jnp.arange(3)
    np.testing.assert_array_equal(program(js.pure_callback)(x, n), [0, 1, 2])
    like = jax.ShapeDtypeStruct((2,), jax.dtypes.float0)
    found = wrap(lambda: js.pure_callback(lambda: np.zeros(2, like.dtype), like))()
    assert (found.shape, found.dtype) == (like.shape, like.dtype)


@both
@pytest.mark.parametrize("method", ["sequential", "expand_dims"])
def test_symbolic_shapes_can_be_traced(pure_callback, method):
    def f(x):
        return pure_callback(np.sin, x, x, vmap_method=method)

    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("a, b"), np.float32)
    assert jax.eval_shape(f, like).shape == jax.eval_shape(jax.vmap(f), like).shape == like.shape
    if pure_callback is js.pure_callback:
        with pytest.raises(js.Error, match="sin cannot be exported"):
            jax.export.export(jax.jit(f))(like)


@both
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(("debug", "value"), [(jax.debug_nans, np.nan), (jax.debug_infs, np.inf)])
def test_debugging_sees_special_values(pure_callback, wrap, debug, value):
    with debug(True), pytest.raises(FloatingPointError):
        wrap(lambda x: pure_callback(lambda _: np.float32(value), x, x))(jnp.float32(1))


def random_tree(rng, leaves):
    """A pytree with these leaves, in this order."""
    if len(leaves) == 1 and rng.random() < 0.6:
        return leaves[0]
    cut = rng.randint(0, len(leaves))
    children = [random_tree(rng, part) if part else None for part in (leaves[:cut], leaves[cut:])]
    return rng.choice([tuple, list, lambda both: dict(zip("ab", both, strict=True))])(children)


@pytest.mark.parametrize("seed", range(30))
def test_random_trees_shapes_and_vmaps(seed):
    rng = random.Random(seed)
    method = ["sequential", "sequential_unrolled", "expand_dims", "broadcast_all"][seed % 4]
    method = "legacy_vectorized" if seed % 9 == 8 else method
    dtypes = [np.float32, np.int32, np.uint8, np.complex64, jnp.bfloat16, bool]

    def shape():
        return tuple(np.int64(rng.choice([0, 1, 2, 2, 3])) for _ in range(rng.randint(0, 3)))

    count, depth = rng.randint(1, 4), rng.randint(0, 2)
    shapes, levels = [shape() for _ in range(count)], []
    for _ in range(depth):
        size, sure = rng.randint(1, 3), rng.randrange(count)
        axes = [rng.randint(0, len(each)) for each in shapes]
        axes = [at if i == sure or rng.random() < 0.5 else None for i, at in enumerate(axes)]
        pairs = zip(shapes, axes, strict=True)
        shapes = [each if at is None else (*each[:at], size, *each[at:]) for each, at in pairs]
        levels.append((size, axes))
    values = np.random.default_rng(seed)
    arrays = [values.integers(0, 4, each).astype(rng.choice(dtypes)) for each in shapes]
    results = [jax.ShapeDtypeStruct(shape(), rng.choice(dtypes)) for _ in range(rng.randint(1, 3))]
    given, wanted, returned = (
        jax.tree.structure(random_tree(rng, [0] * n)) for n in (count, len(results), len(results))
    )
    batch = () if method.startswith("sequential") else tuple(size for size, _ in levels[::-1])
    wrap = rng.choice([lambda f: f, jax.jit])

    def callback(tree, *, scale):
        """Its results depend on each argument's shape, type, values and place."""
        leaves = jax.tree.leaves(tree)
        text = repr([(each.shape, each.dtype, np.asarray(each).tolist()) for each in leaves])
        mine = np.random.default_rng([*text.encode(), int(np.sum(np.asarray(scale)))])
        made = [mine.integers(0, 9, batch + like.shape).astype(like.dtype) for like in results]
        return returned.unflatten(made)

    def program(pure_callback):
        def f(*leaves):
            tree, like = given.unflatten(leaves), wanted.unflatten(results)
            return pure_callback(callback, like, tree, scale=2, vmap_method=method)

        for _, axes in levels:
            f = jax.vmap(f, tuple(axes))
        return wrap(f)

    same(program, *arrays)


def test_more_leaves_and_axes_than_a_signature_can_have():
    deep = np.arange(2, dtype=np.float32).reshape((1,) * 39 + (2,))
    args = [deep, *np.arange(600, dtype=np.float32)]

    def f(args):
        return js.pure_callback(lambda *xs: xs[::-1], args[::-1], *args)

    for found, expected in zip(jax.jit(f)(args), args[::-1], strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_results_that_do_not_fit_are_refused_and_a_list_may_be_an_array(wrap):
    def call(returned):
        like = jax.ShapeDtypeStruct((2,), np.float32)
        return wrap(lambda: js.pure_callback(lambda: returned, like))().tolist()

    assert call([1.0, 2.0]) == [1, 2]
    with pytest.raises((js.Error, *FAILURE), match=r"lambda: the function returned shape \(3,\)"):
        call(np.ones(3))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_wide_integers_are_narrowed_as_by_jax(wrap):
    wide = np.array([2**40 + 5, -(2**31) - 1]), np.array([2**63 + 7], np.uint64)
    like = jax.ShapeDtypeStruct((2,), np.int32), jax.ShapeDtypeStruct((1,), np.uint32)
    same(lambda pure_callback: wrap(lambda: pure_callback(lambda: wide, like)))


@pytest.mark.parametrize("method", ["sequential", "expand_dims"])
def test_nothing_is_compiled_outside_jit(method):
    def f(v):
        return js.pure_callback(lambda v: np.sin(v), v, v, vmap_method=method)

    events, x = [], jnp.array(X)

    def listener(name, *_, **__):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        found = jax.vmap(jax.vmap(f))(x)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    np.testing.assert_array_equal(found, np.sin(X))
    assert not events


@pytest.mark.several_devices
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("method", ["sequential", "expand_dims"])
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_arguments(wrap, method, kind):
    def f(v):
        like = jax.ShapeDtypeStruct(v.shape, v.dtype)
        return js.pure_callback(lambda v: jnp.cumsum(v, -1), like, v, vmap_method=method)

    mesh = jax.make_mesh((2,), ("x",), (kind,))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.P("x"))
        shards = jax.shard_map(f, in_specs=jax.P("x"), out_specs=jax.P("x"))
        for program in (f, jax.vmap(f), shards):
            np.testing.assert_array_equal(wrap(program)(x), X.cumsum(-1))


def test_an_eager_result_is_on_the_device_of_its_arguments():
    x = jax.device_put(X, jax.devices()[-1])
    assert js.pure_callback(np.sin, x, x).devices() == x.devices()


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


def test_an_eager_failure_gives_its_item():
    def over_items(function):
        like = jax.ShapeDtypeStruct((), "f")
        each = jax.vmap(lambda x: js.pure_callback(function, like, x, vmap_method="sequential"))
        return jax.vmap(each)(jnp.ones((3, 2)).at[2, 1].set(0))

    with pytest.raises(ZeroDivisionError, match=r"at index \(2, 1\) of the batch"):
        over_items(lambda x: 1 / float(x))
    with pytest.raises(js.Error, match=r"returned shape .* \(at index \(2, 1\) of the batch"):
        over_items(lambda x: x if x else np.ones(2))
