"""Pure ops under jit, on automatic and explicit meshes."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from sharding.meshes import KINDS, assert_close, make_mesh, put, random, run, shard_shape
from sharding.subjects import INFALLIBLE, NAMES, library, subject, twin

import jaxsplice as js
from jaxsplice._core import sums

kinds = pytest.mark.parametrize("kind", KINDS)


def _grad(f):
    return jax.grad(lambda a, x: (f(a, x) ** 2).sum(), (0, 1))


TRANSFORMATIONS = {
    "call": lambda f: f,
    "jvp": lambda f: lambda a, x: jax.jvp(f, (a, x), (a * a, jnp.cos(x))),
    "jvp of one": lambda f: lambda a, x: jax.jvp(lambda x: f(a, x), (x,), (x,)),
    "jacfwd": lambda f: lambda a, x: jax.jacfwd(lambda s: f(a, x * s))(jnp.ones(2)),
    "directions": lambda f: (
        lambda a, x: jax.vmap(lambda dx: jax.jvp(lambda x: f(a, x), (x,), (dx,))[1])(
            jnp.stack([x, x * x])
        )
    ),
    "linearize": lambda f: lambda a, x: jax.linearize(f, a, x)[1](a * a, x),
    "grad": _grad,
    "checkpoint": lambda f: _grad(jax.checkpoint(f)),
    "second order": lambda f: lambda a, x: jax.jvp(_grad(f), (a, x), (a, x))[1],
    "scan": lambda f: lambda a, x: jax.lax.map(lambda s: f(a, x * s), jnp.arange(2.0)),
}
MESHES = [{"x": 4}, {"x": 2}, {"x": 3}, {"x": 2, "y": 2}, {"x": 1, "y": 4}]


@st.composite
def layouts(draw):
    """A mesh, and for each batch axis its size, its mesh axes and the arguments that have it."""
    sizes = draw(st.sampled_from(MESHES))
    order = draw(st.permutations(range(4)))
    mesh = make_mesh(draw(st.sampled_from(list(KINDS))), order, **sizes)
    depth = draw(st.integers(1, 2))
    places = {name: draw(st.integers(0, depth - 1)) for name in draw(st.permutations(list(sizes)))}
    levels = []
    for level in range(depth):
        names = tuple(name for name, place in places.items() if place == level)
        size = int(np.prod([mesh.shape[name] for name in names])) * draw(st.integers(1, 2))
        uses = draw(st.sampled_from(["ss", "s1", "1s", "sr", "rs"]))  # Sharded, size 1, replicated.
        levels.append((size, names or None, uses))
    return mesh, levels


@settings(max_examples=50)
@given(
    layouts(),
    st.sampled_from(NAMES),
    st.sampled_from(list(TRANSFORMATIONS)),
    st.booleans(),
    st.booleans(),
)
@pytest.mark.several_devices
def test_matches_one_device_without_gathering(layout, name, transformation, vmapped, in_context):
    mesh, levels = layout
    values, arrays = [], []
    for index, core in enumerate([(3, 2), (2,)]):
        shape = [1 if uses[index] == "1" else size for size, _, uses in levels]
        spec = [names if uses[index] == "s" else None for _, names, uses in levels]
        values.append(random(*shape, *core))
        arrays.append(put(mesh, values[-1], *spec))

    def function(op):
        uses = levels[0][2]
        if not vmapped or "r" in uses:  # vmap wants what it maps to be sharded alike.
            return TRANSFORMATIONS[transformation](op)
        mapped = jax.vmap(op, tuple(None if use == "1" else 0 for use in uses))
        return TRANSFORMATIONS[transformation](
            lambda *xs: mapped(*(x[0] if u == "1" else x for x, u in zip(xs, uses, strict=True)))
        )

    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        found, collectives = run(function(subject(name)), *arrays)
    assert_close(found, jax.jit(function(twin))(*values))
    backward = transformation in ("grad", "checkpoint", "second order")
    # The gradient of a replicated argument is replicated too, so it has to be gathered.
    if not (backward and any("r" in uses for _, _, uses in levels)):
        assert collectives <= ({"all-reduce"} if backward or name not in INFALLIBLE else set())
    if transformation == "call":
        assert found.size == np.prod(shard_shape(found)) * mesh.size


@kinds
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.several_devices
def test_gradient_with_a_shared_argument(kind, name):
    mesh = make_mesh(kind, x=4)
    a, x = random(3, 2), random(8, 2)
    found, collectives = run(_grad(subject(name)), put(mesh, a), put(mesh, x, "x"))
    assert_close(found, _grad(twin)(a, x))
    assert collectives == {"all-reduce"}
    assert shard_shape(found[1]) == (8 // mesh.size, 2)


@kinds
def test_eager_call_and_gradient(kind):
    mesh, op = make_mesh(kind, x=4), subject("column-major, fused")
    a, x = random(3, 2), random(8, 2)
    with jax.set_mesh(mesh):
        y, gradient = op(a, put(mesh, x, "x")), _grad(op)(put(mesh, a), put(mesh, x, "x"))
    assert_close([y, gradient], [twin(a, x), _grad(twin)(a, x)])
    assert shard_shape(y) == (8 // mesh.size, 3)


@kinds
@pytest.mark.parametrize("shape", [(8, 3), (3,)])
def test_in_place_result(kind, shape):
    mesh = make_mesh(kind, x=4)
    x, y = random(8, 3), random(*shape, seed=1)
    sharded = put(mesh, y, *["x"] * (len(shape) - 1))
    found, collectives = run(library().axpy, 2.0, put(mesh, x, "x"), sharded)
    assert_close([found, sharded], [2 * x + y, y])
    assert not collectives
    assert shard_shape(found) == (8 // mesh.size, 3)


def test_donated_shards_are_updated_where_they_are():
    mesh = make_mesh(x=4)
    x, y = put(mesh, random(8, 3), "x"), put(mesh, random(8, 3), "x") + 0
    before = [shard.data.unsafe_buffer_pointer() for shard in y.addressable_shards]
    found = jax.jit(library().axpy, donate_argnums=2)(2.0, x, y)
    assert [shard.data.unsafe_buffer_pointer() for shard in found.addressable_shards] == before


@kinds
def test_several_results(kind):
    mesh, x = make_mesh(kind, x=4), random(4, 6)
    (y, n), collectives = run(library().halves, put(mesh, x, "x"))
    assert_close([y, n], [x[:, ::2], np.full(4, 6)])
    assert not collectives
    assert (shard_shape(y), shard_shape(n)) == ((4 // mesh.size, 3), (4 // mesh.size,))


@pytest.mark.parametrize("shape", [(1, 3), (3, 1), (5, 3), (7, 2), (6, 5)])
@pytest.mark.parametrize("spec", [(("x", "y"),), ("y", "x")])
def test_uneven_shards_hold_only_real_items(shape, spec):
    mesh, seen = make_mesh(x=2, y=2), []

    @js.host("(x: f32, scale: f32) -> f32")
    def record(x, scale):
        seen.append(float(x))
        return x * scale

    def function(x, scale):
        return record(jax.lax.with_sharding_constraint(x, NamedSharding(mesh, jax.P(*spec))), scale)

    x = 1 + np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    scale = random(shape[1])
    assert_close(jax.jit(function)(put(mesh, x), scale), x * scale)
    assert set(seen) == set(x.flat)
    if shape[0] > 4:
        assert len(seen) == x.size


def test_empty_batch():
    mesh = make_mesh(x=4)
    found = jax.jit(library().wave)(random(3, 2), put(mesh, random(4, 0, 2), "x"))
    assert found.shape == (4, 0, 3)


def test_automatic_core_axis_is_gathered():
    mesh = make_mesh(x=2, y=2)
    a, x = random(4, 6, 2), random(4, 2)
    function = jax.jit(library().wave, out_shardings=NamedSharding(mesh, jax.P("x", "y")))
    assert_close(function(put(mesh, a, "x", "y"), put(mesh, x, "x", "y")), twin(a, x))
    assert_close(library().wave(put(mesh, a[0], "x", "y"), x[0]), twin(a[0], x[0]))


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jax.vmap(f, (None, 0))])
def test_explicit_core_axis_is_refused(wrap):
    x = put(make_mesh("explicit", x=2, y=2), random(4, 2), "x", "y")
    with pytest.raises(js.SignatureError, match=r"wave: a core axis of 'x' .* 'y'.*reshard"):
        wrap(library().wave)(random(3, 2), x)


@pytest.mark.parametrize(
    ("spec", "message"), [(("y",), "over both 'x' and 'y'"), ((None, "x"), "same mesh axis")]
)
def test_explicit_shardings_must_agree(spec, message):
    mesh = make_mesh("explicit", x=2, y=2)
    with pytest.raises(js.SignatureError, match=message):
        library().wave(put(mesh, random(2, 2, 3, 2), "x"), put(mesh, random(2, 2, 2), *spec))


@kinds
@pytest.mark.parametrize("in_context", [False, True])
@pytest.mark.several_devices
def test_cotangents_summed_in_chunks_stay_sharded(kind, in_context, monkeypatch):
    monkeypatch.setattr(sums, "CHUNK_BYTES", 200)
    mesh = make_mesh(kind, x=4)
    a, x = random(3, 2), random(28, 2)
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        function = _grad(subject("column-major, fused"))
        found, collectives = run(function, put(mesh, a), put(mesh, x, "x"))
    assert_close(found, _grad(twin)(a, x))
    assert collectives == {"all-reduce"}


@kinds
@pytest.mark.parametrize("vmapped", [False, True])
def test_pure_callback_sees_whole_arrays(kind, vmapped):
    def function(x):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return js.pure_callback(np.sort, like, x, vmap_method="expand_dims")

    x = put(make_mesh(kind, x=2, y=2), random(4, 6), "x", "y")
    assert_close(jax.jit(jax.vmap(function) if vmapped else function)(x), np.sort(random(4, 6)))


@pytest.mark.several_devices
def test_wide_types_and_static_text(x64):
    @js.host("(x: c128[...], *, label: str) -> (c128[...], i64[...])")
    def tag(x, label):
        return x.conj(), np.full(x.shape, len(label) << 40)

    x = np.arange(4) * (1 + 1e-12j)
    label = 'é "\\\n'
    (y, n), collectives = run(lambda x: tag(x, label=label), put(make_mesh(x=4), x, "x"))
    np.testing.assert_array_equal(y, x.conj())
    np.testing.assert_array_equal(n, len(label) << 40)
    assert collectives == {"all-reduce"}  # Of its status.


def test_the_advice_to_gather_a_core_axis_works_with_no_mesh_set():
    total, mesh = js.host("total(x: f32[n]) -> f32")(np.sum), make_mesh("explicit", x=2)
    x = put(mesh, random(3, 4), None, "x")
    with pytest.raises(js.SignatureError) as error:
        total(x)
    _, advice = str(error.value).split("gather it with ")
    for call in (lambda f: f), jax.jit:
        found = call(lambda x: total(eval(advice, {"jax": jax, "mesh": mesh, "x": x})))(x)
        assert_close(found, random(3, 4).sum(1))
