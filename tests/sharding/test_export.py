"""jax.export, and the names that ops have in programs."""

import gzip
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from resources import library as store_library
from sharding.meshes import KINDS, assert_close, make_mesh, put, random, run, shard_shape
from sharding.subjects import SIGNATURES, SOURCE, library, subject, twin
from support import run_python

import jaxsplice as js


def _export(function, *arguments, **options):
    export = jax.export.export(jax.jit(function), disabled_checks=js.export_checks(), **options)
    return export(*arguments)


def _symbolic(*shapes):
    scope = jax.export.SymbolicScope()
    return [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), np.float32)
        for shape in shapes
    ]


def _grad(function):
    return jax.grad(lambda *xs: (function(*xs) ** 2).sum(), (0, 1))


def _native_vjp():
    op = library().column

    def backward(saved, g):
        a, x = saved
        g = g * jnp.cos(a @ x)
        return jnp.outer(g, x), g @ a

    op.defvjp(lambda *xs: (op(*xs), xs), backward)
    return op


@pytest.mark.parametrize("name", ["native, jvp", "native batch, reference", "vjp"])
def test_symbolic_sizes_and_gradient(name):
    op = _native_vjp() if name == "vjp" else subject(name)
    data = _export(op, *_symbolic("m, n", "b, n")).serialize(vjp_order=1)
    loaded = jax.export.deserialize(data).call
    for b, m, n in [(1, 1, 1), (5, 3, 2)]:
        a, x = random(m, n), random(b, n)
        assert_close([loaded(a, x), _grad(loaded)(a, x)], [twin(a, x), _grad(twin)(a, x)])


def test_a_symbolic_result_size_and_an_in_place_result():
    lib = library()
    exported = _export(lambda x: lib.halves(lib.axpy(2.0, x, x))[0], *_symbolic("b, n"))
    assert_close(exported.call(random(3, 7)), 3 * random(3, 7)[:, :6:2])


@pytest.mark.parametrize("kind", KINDS)
def test_an_exported_program_still_runs_on_shards(kind):
    mesh = make_mesh(kind, x=4)
    a, x = random(3, 2), random(8, 2)
    arrays = put(mesh, a), put(mesh, x, "x")
    with jax.set_mesh(mesh):
        loaded = jax.export.deserialize(_export(subject("native, jvp"), *arrays).serialize(1)).call
        found, collectives = run(loaded, *arrays)
        gradient = jax.jit(_grad(loaded))(*arrays)
    assert_close([found, gradient], [twin(a, x), _grad(twin)(a, x)])
    assert not collectives
    assert shard_shape(found) == (8 // mesh.size, 3)


def test_symbolic_sizes_on_a_mesh():
    mesh = make_mesh(x=4)
    a, x = _symbolic("3, 2", "4 * b, 2")
    x = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P("x")))
    found = _export(library().wave, a, x).call(
        put(mesh, random(3, 2)), put(mesh, random(8, 2), "x")
    )
    assert_close(found, twin(random(3, 2), random(8, 2)))


@pytest.mark.several_devices(2)
def test_symbolic_sizes_on_a_mesh_for_an_op_that_throws():
    source = 'void half(float x, float& y) { if (x < 0) throw "negative"; y = x / 2; }'
    half, mesh = js.native(source, "half(x: f32) -> f32").half, make_mesh(x=2)
    x = put(mesh, np.arange(4, dtype=np.float32), "x")
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2 * b"), x.dtype, sharding=x.sharding)
    mapped = jax.shard_map(half, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    if jax.__version_info__ >= (0, 12):  # Before, JAX fills in no size inside a shard_map.
        assert_close(_export(mapped, like).call(x), x / 2)
    total = _export(lambda x: half(x).sum(), like).call
    with pytest.raises(Exception, match="negative"):
        float(total(x - 1))
    assert total(x) == 3


@pytest.mark.several_devices(2)
def test_an_op_that_throws_in_a_shard_map_beside_symbolic_sizes():
    source = 'void half(float x, float& y) { if (x < 0) throw "negative"; y = x / 2; }'
    lib, mesh = js.native(source, "half(x: f32) -> f32"), make_mesh(x=2)
    x = put(mesh, np.arange(4, dtype=np.float32), "x")
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2 * b"), x.dtype, sharding=x.sharding)

    def exported(body):
        mapped = jax.shard_map(body, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        return _export(lambda a, x: mapped(a, x).sum(), like, x)

    total = exported(lambda a, x: lib.half(x) + a.sum()).call
    with pytest.raises(Exception, match="negative"):
        float(total(x, x - 1))
    assert total(x, x) == 15

    # Before JAX 0.12, sharing a failure in this loop would crash jaxlib.
    loop = exported(lambda a, x: jax.lax.while_loop(lambda x: x.max() * a.sum() > 5, lib.half, x))
    assert loop.call(x, x) == js.relink(loop, lib).call(x, x) == 2.25


@pytest.mark.several_devices(2)
def test_relinking_an_op_of_symbolic_size_in_a_shard_map():
    source = 'void half(float x, float& y) { if (x < 0) throw "negative"; y = x / 2; }'
    lib, mesh = js.native(source, "half(x: f32) -> f32"), make_mesh(x=2)
    x = put(mesh, np.arange(4, dtype=np.float32), "x")
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2 * b"), x.dtype, sharding=x.sharding)
    mapped = jax.shard_map(lib.half, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    if jax.__version_info__ < (0, 12):
        with pytest.raises(js.SignatureError, match="half with a symbolic size inside shard_map"):
            js.relink(_export(mapped, like), lib)
        like = x
    assert js.relink(_export(mapped, like), lib).call(x).tolist() == [0, 0.5, 1, 1.5]


def test_several_platforms():
    op = subject("native batch, reference")
    exported = _export(op, random(3, 2), random(2), platforms=["cuda", "cpu"])
    assert_close(exported.call(random(3, 2), random(2)), twin(random(3, 2), random(2)))


def test_a_fresh_process_needs_the_library(tmp_path):
    mesh, op = make_mesh(x=2), library().wave
    a, x = np.ones((3, 2), np.float32), np.ones((4, 2), np.float32)
    (tmp_path / "one").write_bytes(_export(op, a, x).serialize())
    (tmp_path / "two").write_bytes(_export(op, put(mesh, a), put(mesh, x, "x")).serialize())
    run_python(
        f"""
        import pathlib
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
        a, x = np.ones((3, 2), "f"), np.ones((4, 2), "f")
        inputs = {{"one": x, "two": jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))}}

        def call(name):
            data = pathlib.Path({str(tmp_path)!r}, name).read_bytes()
            return jax.export.deserialize(bytearray(data)).call(a, inputs[name])

        for name in inputs:
            try:
                call(name).block_until_ready()
            except Exception as error:
                assert "wave: this op is not loaded" in str(error), error
            else:
                raise AssertionError("it ran without its library")
        js.native({SOURCE!r}, *{SIGNATURES!r})
        for name in inputs:
            np.testing.assert_allclose(call(name), np.full((4, 3), np.sin(2)), rtol=1e-6)
        """
    )


def test_python_code_and_objects_are_refused_by_name():
    store = store_library().Store()
    refused = {
        "halve": js.host("halve(x: i32) -> i32")(lambda x: x // 2),
        "Store.push": store.push,
        r"tap\(print\)": lambda x: js.tap(print, x),
    }
    for name, function in refused.items():
        with pytest.raises(js.Error, match=f"{name} cannot be exported"):
            _export(function, 1)


@pytest.mark.parametrize("devices", [1, 4])
def test_ops_carry_their_names(devices, tmp_path):
    lib, double = library(), js.host("double_it(x: f32[...]) -> f32[...]")(lambda x: 2 * x)
    function = jax.jit(lambda a, x: double(lib.wave(a, x)))
    arguments = random(3, 2), put(make_mesh(x=devices), random(4, 2), "x")
    jaxpr = str(function.trace(*arguments).jaxpr)
    lines = function.lower(*arguments).compile().as_text().splitlines()
    ours = [line for line in lines if re.search('="jaxsplice(_cuda)?"', line)]
    calls = [line.partition("op_name=")[2].split()[0] for line in ours]
    for name, call in zip(["wave", "double_it"], calls, strict=True):
        assert name in jaxpr
        assert name in call
    if jax.default_backend() != "cpu":  # A GPU's profile needs CUPTI, and has only its kernels.
        return
    with jax.profiler.trace(tmp_path, create_perfetto_trace=True):
        function(*arguments).block_until_ready()
    (trace,) = tmp_path.rglob("perfetto_trace.json.gz")
    events = [
        e.get("name", "") for e in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    ]
    for name in ["wave", "double_it"]:
        assert any(event.startswith(name) for event in events)


def test_serializing_an_op_with_no_results_is_refused_by_name():
    lib = js.native(
        "void note(float) {} void noted(float x, float& y) { y = x; }",
        "note(x: f32)",
        "noted(x: f32) -> f32",
    )
    exported = _export(lambda x: (lib.note(x), 2 * x)[1], 1.0)
    assert exported.call(1.0) == 2
    with pytest.raises(js.Error, match=r"^note has no results.*Give the op a result"):
        exported.serialize()
    data = _export(lambda x: 2 * lib.noted(x), 1.0).serialize()
    assert jax.export.deserialize(data).call(1.0) == 2
