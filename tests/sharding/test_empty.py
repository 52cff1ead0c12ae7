"""Empty arrays in programs on several devices. One in a shard_map crashes JAX 0.11's compiler."""

import jax
import pytest
from support import run_python

import jaxsplice as js

pytestmark = pytest.mark.several_devices


def test_ordered_calls_take_empty_arrays_and_no_shard_map_does():
    printed = run_python(
        """
        mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))
        x = jax.device_put(np.ones(8, np.float32), jax.NamedSharding(mesh, jax.P("x")))

        @js.resource
        class Sizes:
            @js.method("(a: f32[m], x: f32[n]) -> (f32[m], i32)")
            def of(self, a, x):
                return a, np.int32(10 * a.size + x.size)

        sizes, shapes = Sizes(), []

        @jax.jit
        def program(x):
            js.tap(lambda a: shapes.append(a.shape), jnp.zeros((0, 3), jnp.complex64))
            return sizes.of(x[:0], x)

        nothing, size = program(x)
        js.sync()
        print(nothing.shape, size, shapes)
        maps = [line for line in program.lower(x).as_text().splitlines() if "manual_axes" in line]
        print(len(maps) > 0, any("tensor<0x" in line for line in maps))
    """,
        env={"JAX_NUM_CPU_DEVICES": "4"},
    )
    assert printed.splitlines() == ["(0,) 8 [(0, 3)]", "True False"]


def test_an_op_that_can_throw_in_a_loop_that_carries_nothing():
    """XLA sees that the arrays of these loops are empty or never change, and drops them."""
    printed = run_python(
        """
        from sharding.meshes import make_mesh, put

        same = js.host("(x: f32) -> f32")(lambda x: x)
        size = js.host("(x: f32[m, n]) -> f32")(lambda x: np.float32(x.size))
        one = js.host("() -> f32")(lambda: np.float32(1))
        loop = jax.lax.while_loop

        @jax.jit
        def program(x):
            return [
                loop(lambda x: x.sum() > 0, same, x),
                loop(lambda x: x.sum() > 0, jax.jit(lambda x: x + size(x)), x),
                loop(lambda x: size(x) > 0, jnp.sin, x),
                loop(lambda n: one() > n, lambda n: n + 0, 5),
                jax.lax.fori_loop(0, 3, lambda _, n: n + one() + size(x), 0.0),
            ]

        *arrays, unchanged, count = program(put(make_mesh(x=4), np.zeros((4, 0), np.float32), "x"))
        print({each.shape for each in arrays}, unchanged, count)
    """,
        env={"JAX_NUM_CPU_DEVICES": "4"},
    )
    assert printed.strip() == "{(4, 0)} 5 3.0"


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="such a tap is refused")
def test_a_tap_of_nothing_in_a_shard_map_over_some_axes():
    printed = run_python(
        """
        mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
        x = jax.device_put(np.ones((4, 0), np.float32), jax.NamedSharding(mesh, jax.P("x")))
        seen = []

        def over(axis, body, **options):
            return jax.shard_map(
                body, in_specs=jax.P(axis), out_specs=None, axis_names={axis}, **options
            )

        def tap(a):
            js.tap(lambda a: seen.append(a.shape), a)

        for body in (tap, over("y", tap), lambda a: js.tap(lambda: seen.append(None))):
            jax.jit(over("x", body, mesh=mesh), keep_unused=True)(x)
            js.sync()
        print(seen)
    """,
        env={"JAX_NUM_CPU_DEVICES": "4"},
    )
    assert printed.strip() == str([(2, 0)] * 2 + [(1, 0)] * 4 + [None] * 2)


@pytest.mark.parametrize("jit", [jax.jit, js.jit])
def test_a_shard_map_that_takes_and_gives_nothing_needs_its_mesh_set(jit):
    mesh, seen = jax.make_mesh((jax.device_count(),), ("x",)), []

    @jit
    @jax.shard_map(mesh=mesh, in_specs=(), out_specs=None)
    def greet():
        js.tap(lambda index: seen.append(int(index)), jax.lax.axis_index("x"))

    with pytest.raises(js.Error, match=r"tap.* uses no array .*jax\.set_mesh\(mesh\)"):
        greet()
    with jax.set_mesh(mesh):
        greet()
    js.sync()
    assert sorted(seen) == list(range(mesh.size))


def test_a_tap_in_a_pmap_needs_a_mapped_argument():
    x, seen = jax.numpy.arange(jax.device_count()), []
    with pytest.raises(js.Error, match=r"pmap .* Give it a mapped argument"):
        jax.pmap(lambda x: js.tap(seen.append, "here"))(x)
    jax.pmap(lambda x: js.tap(seen.append, "here", after=x))(x)
    js.sync()
    assert seen == ["here"] * len(x)
