"""Frozen tables, against a dict."""

import functools
import itertools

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


@pytest.mark.parametrize("count", [0, 1, 8, 9, 20])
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


@pytest.mark.parametrize("pool", [None, "sum", "mean", "sqrtn"])
def test_bags_and_weights(pool):
    table, rows = filled(9)
    rows[~rows.any(axis=1)] = 7
    weights, offsets = np.arange(20, dtype="f") % 3, np.array([1, 5, 5, 6, 17])

    def pooled(begin, end):
        own = weights[begin:end]
        total = {"sum": 1, "mean": own.sum(), "sqrtn": np.linalg.norm(own)}[pool]
        return own @ rows[begin:end] / (total or 1)

    @jax.jit
    def read(frozen, ids, offsets):
        lookup = functools.partial(frozen.lookup, pool=pool, default=7)
        ragged = lookup(embedding.Bags(ids, offsets), weights=weights)
        return ragged, lookup(ids.reshape(5, 4), weights=weights.reshape(5, 4))

    if pool:
        ragged = [pooled(*pair) for pair in itertools.pairwise(offsets)]
        even = [pooled(begin, begin + 4) for begin in range(0, 20, 4)]
    else:
        even = (weights[:, None] * rows).reshape(5, 4, 3)
        ragged = np.pad(even.reshape(20, 3)[1:17], [(1, 3), (0, 0)])
    frozen, ids = table.freeze(), embedding.keys(IDS)
    for got, expected in zip(read(frozen, ids, offsets), (ragged, even), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)
    for bad in ([-1, 5, 5, 6, 17], [1, 5, 4, 6, 17], [1, 5, 5, 6, 21]):
        assert np.isnan(read(frozen, ids, np.array(bad))[0]).all()
        with pytest.raises(js.SignatureError, match="never decrease"):
            frozen.lookup(embedding.Bags(ids, bad), pool=pool)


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
    singles = embedding.Bags(ids, np.arange(21))
    np.testing.assert_array_equal(frozen.lookup(singles, pool="mean", weights=2.0), expected)
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(type(frozen).lookup, in_specs=(P(), P("x")), out_specs=P("x"))
        np.testing.assert_array_equal(jax.jit(mapped)(frozen, ids), expected)


def test_an_exported_program_runs_without_jaxsplice(tmp_path):
    table, expected = filled(9)
    leaves, structure = jax.tree.flatten(table.freeze())

    def serve(leaves, low, high):
        frozen, ids = structure.unflatten(leaves), embedding.Keys(low, high)
        singles = embedding.Bags(ids, jnp.arange(low.shape[0] + 1))
        return frozen.lookup(ids), frozen.lookup(singles, pool="mean", weights=2.0)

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
        np.testing.assert_array_equal(rows, [expected, expected])
        """,
        prelude="",
    )
