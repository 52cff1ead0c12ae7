"""Frozen tables, against a dict."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import run_python

import jaxsplice as js
from jaxsplice import embedding

# Many of these share a low or a high word.
IDS = np.array(
    [
        (high << 32) + low
        for high in (0, -1, 1, 2**31 - 1, -(2**31))
        for low in (0, 1, 2**31, 2**32 - 1)
    ]
)


def filled(count, **options):
    """A table with that many of IDS, and what each of IDS should give."""
    random = np.random.default_rng(count)
    present = random.permutation(IDS)[:count]
    rows = dict(zip(present.tolist(), random.normal(size=(count, 3)).astype("f"), strict=True))
    table = embedding.Table(3, **options)
    for key, row in rows.items():
        table.insert(key, row)
    return table, np.array([rows.get(key, np.zeros(3, "f")) for key in IDS.tolist()])


@pytest.mark.parametrize("count", [0, 1, 2, 8, 9, 20])
def test_rows_are_found_and_unseen_keys_give_zeros(count):
    table, expected = filled(count)
    frozen = table.freeze()
    table.insert(IDS[0], [9, 9, 9])
    table.close()
    np.testing.assert_array_equal(frozen.lookup(IDS), expected, strict=True)


def test_it_is_plain_arrays_under_any_transformation():
    table, expected = filled(9)
    frozen, ids = table.freeze(), embedding.keys(IDS)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(frozen))
    mapped = jax.jit(jax.vmap(lambda frozen, ids: frozen.lookup(ids), (None, 0)))
    np.testing.assert_array_equal(mapped(frozen, ids), expected)
    assert frozen.lookup(np.zeros((0, 2), int)).shape == (0, 2, 3)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(jax.jit(frozen.lookup)(IDS), expected, strict=True)
    with pytest.raises(js.Error, match="eager only"):
        jax.jit(table.freeze)()


def test_it_takes_the_ids_that_its_table_takes():
    narrow, wide = embedding.Table(1, key_dtype="int32"), embedding.Table(1)
    narrow.insert([-1, 5], [[np.nan], [2]])
    wide.insert("cat", [3])
    assert narrow.freeze().lookup(jnp.array([5, -2])).tolist() == [[2], [0]]
    assert wide.freeze().lookup(["cat", "dog"]).tolist() == [[3], [0]]
    with pytest.raises(js.SignatureError, match=r"frozen\.lookup: .*truncates"):
        wide.freeze().lookup(jnp.array([5]))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_tables_and_ids(kind):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (kind,))
    table, expected = filled(9, mesh=mesh)
    frozen = table.freeze()
    ids = jax.device_put(embedding.keys(IDS), NamedSharding(mesh, P("x")))
    np.testing.assert_array_equal(frozen.lookup(ids), expected)
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(type(frozen).lookup, in_specs=(P(), P("x")), out_specs=P("x"))
        np.testing.assert_array_equal(jax.jit(mapped)(frozen, ids), expected)


def test_an_exported_program_runs_without_jaxsplice(tmp_path):
    table, expected = filled(9)
    leaves, structure = jax.tree.flatten(table.freeze())

    def serve(leaves, low, high):
        return structure.unflatten(leaves).lookup(embedding.Keys(low, high))

    count, batch = jax.export.symbolic_shape("count, batch")
    shapes = [jax.ShapeDtypeStruct((count, *each.shape[1:]), each.dtype) for each in leaves]
    half = jax.ShapeDtypeStruct((batch,), np.uint32)
    (tmp_path / "program").write_bytes(
        jax.export.export(jax.jit(serve))(shapes, half, half).serialize()
    )
    np.savez(tmp_path / "arrays", *leaves, IDS, expected)
    run_python(
        f"""
        import os, sys
        sys.modules["jaxsplice"] = None
        import jax, numpy as np
        os.chdir({str(tmp_path)!r})
        *leaves, ids, expected = np.load("arrays.npz").values()
        program = jax.export.deserialize(bytearray(open("program", "rb").read()))
        rows = program.call(leaves, ids.astype(np.uint32), (ids >> 32).astype(np.uint32))
        np.testing.assert_array_equal(rows, expected)
        """,
        prelude="",
    )
