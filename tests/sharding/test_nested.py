"""Ordered calls inside shard_maps that each hold only some axes, and beside axes of size 1."""

import jax
import jax.numpy as jnp
import pytest
from sharding.meshes import KINDS, assert_close, make_mesh, put, random
from support import run_python

import jaxsplice as js

pytestmark = pytest.mark.several_devices(4)

PROGRAM = """
    def over(axis, body):
        return jax.shard_map(body, in_specs=jax.P(axis), out_specs=jax.P(axis), axis_names={axis})

    def tapped(a):
        return js.tap(lambda a: seen.append(a.tolist()), a, through=a) + 1

    def constrained(a):
        return tapped(jax.jit(lambda a: jax.lax.with_sharding_constraint(a, jax.P("z")))(a))

    for sizes in [(2, 2, 1), (4, 1, 1), (1, 4, 1), (2, 1, 2)]:
        mesh = jax.make_mesh(sizes, ("x", "y", "z"), (jax.sharding.AxisType.Auto,) * 3)
        for body in (tapped, constrained):
            x, seen = np.arange(8, dtype=np.float32), []
            with jax.set_mesh(mesh):
                try:
                    found = jax.jit(over("x", over("y", body)))(x)
                except js.Error as error:
                    assert "Leave out axis_names=" in str(error) and "tap(" in str(error)
                    print("refused")
                    continue
            js.sync()
            assert found.tolist() == (x + 1).tolist()
            assert sorted(seen) == x.reshape(sizes[0] * sizes[1], -1).tolist()
            print("right")
"""


def test_a_tap_fires_for_each_shard_or_is_refused():
    printed = run_python(PROGRAM, env={"JAX_NUM_CPU_DEVICES": "4"})
    with_two_large_axes = "right" if jax.__version_info__ >= (0, 11) else "refused"
    expected = [with_two_large_axes, "right", "right", with_two_large_axes]
    assert printed.split() == [each for each in expected for _ in range(2)]


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="the older partitioner is gone")
def test_the_older_partitioner_refuses_it():
    env = {"JAX_NUM_CPU_DEVICES": "4", "JAX_USE_SHARDY_PARTITIONER": "0"}
    assert run_python(PROGRAM, env=env).split() == ["refused"] * 8


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="the older partitioner is gone")
def test_the_older_partitioner_runs_ordered_calls_and_refuses_what_it_aborts_on():
    run_python(
        """
        import pytest
        from sharding import failing
        from sharding.meshes import make_mesh, put

        failing.check(pure=False, names=["tap", "method in a loop"])
        mesh, seen = make_mesh(x=2, y=2), []
        x = put(mesh, failing.GOOD, "x")
        jax.jit(lambda x: js.tap(lambda x: seen.append(x.tolist()), x))(x)
        jax.jit(failing.on_shards(lambda x: js.tap(seen.append, "shard") or x, mesh))(x)
        js.sync()
        assert seen == [x.tolist(), *["shard"] * 4]
        with pytest.raises(js.Error, match="half is in a shard_map .* Leave out axis_names="):
            jax.jit(failing.on_shards(failing.op, mesh, axis_names={"x"}))(x)
        assert jax.jit(failing.on_shards(failing.op, mesh))(x) == x.sum() / 2

        empty = put(mesh, np.ones((4, 0), np.float32), "x")
        jax.jit(lambda x: js.tap(seen.append, x, after=x) or x)(empty)
        js.sync()
        assert seen[-1].shape == (4, 0)

        empty = put(make_mesh("explicit", x=4), np.ones((4, 0), np.float32), "x")
        for call in (failing.Halver().half, lambda x: js.tap(print, through=x)):
            with pytest.raises(js.Error, match="has an empty array .* jax_use_shardy_partitioner"):
                jax.jit(call)(empty)
        """,
        env={"JAX_NUM_CPU_DEVICES": "4", "JAX_USE_SHARDY_PARTITIONER": "0"},
    )


@pytest.mark.parametrize("sizes", [(4, 1), (1, 4), (2, 1, 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_tap_beside_a_mesh_with_an_axis_of_size_one(kind, sizes):
    mesh, seen = make_mesh(kind, **dict(zip("xyz", sizes, strict=False))), []
    x = put(mesh, random(4, 4), "x", "y")

    def tapped(x):
        js.tap(seen.append, x)
        return jnp.sin(x)

    found, expected = jax.jit(tapped)(x), jax.jit(jnp.sin)(x)
    js.sync()
    assert_close(seen, [x])
    assert_close(found, expected)
    assert found.sharding == expected.sharding


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="JAX has only Shardy")
@pytest.mark.several_devices(4)
def test_the_older_partitioner_runs_a_shard_map_in_a_branch_or_scan_of_another():
    run_python(
        """
        jax.config.update("jax_use_shardy_partitioner", False)
        import pytest
        from sharding.failing import GOOD, P, in_scan, op
        from sharding.meshes import make_mesh, put
        from support import FAILURE

        def mapped(function, axis, **mesh):
            specs = dict(in_specs=P(axis), out_specs=P(axis), axis_names={axis}, check_vma=False)
            return jax.shard_map(function, **specs, **mesh)

        grid = make_mesh(x=2, y=2)
        branch = lambda x: jax.lax.cond(x[0] > 4, mapped(op, "y"), lambda x: x, x)
        found = jax.jit(mapped(branch, "x", mesh=grid))(put(grid, GOOD, ("x", "y")))
        np.testing.assert_array_equal(found, np.where(GOOD > 4, GOOD / 2, GOOD))

        twice = lambda x: mapped(op, "y")(abs(x)) + in_scan(mapped(op, "y"))(x)
        total = jax.jit(lambda x: mapped(twice, "x", mesh=grid)(x).sum())
        with pytest.raises(FAILURE, match="negative -8"):
            float(total(put(grid, np.where(GOOD == 8, -8, GOOD), ("x", "y"))))
        assert total(put(grid, GOOD, ("x", "y"))) == 0.75 * GOOD.sum()
        """,
        env={
            "JAX_NUM_CPU_DEVICES": "4",
            "XLA_FLAGS": "--xla_cpu_collective_call_terminate_timeout_seconds=20",
        },
    )
