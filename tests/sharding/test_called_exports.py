"""A program that was exported for one device, and is called on several."""

import jax
import numpy as np
import pytest
from sharding.meshes import make_mesh, put, random, run
from sharding.subjects import library
from sharding.test_failures import IMPATIENT
from support import run_python

import jaxsplice as js

P = jax.P
HALF = 'void half(float x, float& y) { if (x < 0) throw "negative"; y = x / 2; }'


def exported(function, *shapes):
    likes = (jax.ShapeDtypeStruct(jax.export.symbolic_shape(each), np.float32) for each in shapes)
    return jax.export.export(jax.jit(function), disabled_checks=js.export_checks())(*likes)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.several_devices
def test_every_device_raises_and_the_next_call_works(symbolic):
    run_python(
        f"""
        import pytest
        from sharding.failing import GOOD, in_cond, in_loop, on_shards
        from sharding.meshes import assert_close, make_mesh, put
        from sharding.test_called_exports import HALF, exported
        from support import FAILURE

        op = js.native(HALF, "half(x: f32) -> f32").half
        line, grid = make_mesh(x=4), make_mesh(order=[2, 0, 3, 1], x=2, y=2)
        partly, unchecked = dict(axis_names={{"x"}}), dict(check_vma=False)
        rows = 8 // grid.shape["x"]
        for mesh, size, case in [
            (line, 8, lambda half: lambda x: half(x).sum() + x.max()),
            (grid, 8, lambda half: lambda x: in_loop(half)(x).sum()),
            (line, 8 // line.size, lambda half: on_shards(half, line)),
            (line, 8 // line.size, lambda half: on_shards(in_cond(half), line, **unchecked)),
            (grid, rows, lambda half: on_shards(half, grid, **partly)),
            (grid, rows, lambda half: on_shards(in_loop(half), grid, **partly, **unchecked)),
        ]:
            function = jax.jit(case(exported(op, "n" if {symbolic} else str(size)).call))
            good, bad = put(mesh, GOOD, "x"), put(mesh, np.where(GOOD == 8, -8, GOOD), "x")
            with pytest.raises(FAILURE, match="half: .*negative"):
                float(function(bad))
            assert_close(function(good), jax.jit(case(lambda x: x / 2))(good))
        """,
        env=IMPATIENT,
        timeout=90,
    )


@pytest.mark.several_devices(2)
def test_a_call_that_all_devices_make_may_fail_on_one():
    source = """#include <atomic>
    std::atomic<int> calls;
    void first(js::In<float, 1> x, float& y) { if (calls++ == 0) throw "first"; y = x(0); }"""
    run_python(
        f"""
        import pytest
        from sharding.meshes import make_mesh, put
        from sharding.test_called_exports import exported
        from support import FAILURE

        first = exported(js.native({source!r}, "first(x: f32[n]) -> f32").first, "n").call
        total = jax.jit(lambda x: (x * first(x)).sum())
        x = put(make_mesh(x=2), np.float32([2, 3]), "x")
        with pytest.raises(FAILURE, match="first: .*first"):
            float(total(x))
        assert total(x) == 10
        """,
        env=IMPATIENT,
    )


@pytest.mark.parametrize("way", ["js.load(path)", "program = js.relink(program, js.native(*lib))"])
def test_a_process_that_only_reads_the_program(way, tmp_path):
    lib = HALF, "half(x: f32) -> f32"
    js.save(js.native(*lib), tmp_path / "half.jsl")
    (tmp_path / "program").write_bytes(exported(js.native(*lib).half, "").serialize())
    run_python(
        f"""
        import pathlib, pytest
        path, lib = pathlib.Path({str(tmp_path)!r}, "half.jsl"), {lib!r}
        program = jax.export.deserialize(bytearray(path.with_name("program").read_bytes()))
        {way}
        with pytest.raises(js.Error, match="half cannot be called inside"):
            jnp.ones(2).at[0].apply(program.call)
        """
    )


def test_a_kernel_that_cannot_fail_needs_no_collective():
    mesh, lib = make_mesh(x=4), library()
    program = exported(lib.wave, "3, 2", f"{8 // mesh.size}, 2")
    for each in (program, js.relink(program, lib)):
        mapped = jax.shard_map(each.call, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
        assert not run(mapped, random(3, 2), put(mesh, random(8, 2), "x"))[1]


@pytest.mark.several_devices(2)
def test_an_op_with_no_results_runs_once_or_is_refused():
    source = """#include <atomic>
    std::atomic<int> calls;
    void note(js::In<float, 1>) { ++calls; }
    void count(float, int32_t& n) { n = calls.exchange(0); }"""
    lib, mesh = js.native(source, "note(x: f32[n])", "count(x: f32) -> i32"), make_mesh(x=2)
    x, noted = put(mesh, random(4), "x"), lambda x: (lib.note(x), x)[1]
    alone = exported(noted, "n").call
    with pytest.raises(js.Error, match=r"note has no results.* called on 2"):
        jax.jit(alone)(x)

    # Both pieces of advice work.
    on_mesh = jax.export.export(jax.jit(noted), disabled_checks=js.export_checks())(x).call
    mapped = jax.shard_map(exported(noted, "2").call, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    for function, count in [(on_mesh, 1), (mapped, 2)]:
        jax.jit(function)(x)
        js.sync()
        assert lib.count(0.0) == count

    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2 * n"), x.dtype, sharding=x.sharding)
    export = jax.export.export(jax.jit(noted), disabled_checks=js.export_checks())
    if jax.__version_info__ < (0, 12):
        with pytest.raises(js.Error, match=r"note has no results, and an array of symbolic size"):
            export(like)
    else:
        np.testing.assert_array_equal(export(like).call(x), x)
        js.sync()
        assert lib.count(0.0) == 1
