import functools
import hashlib
import operator
import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsplice as js
from jaxsplice import embedding

EDGES = np.array([0, -1, 1, 2**32, 2**32 + 1, 2**31, -(2**63), 2**63 - 1])
ROWS = np.arange(16, dtype=np.float32).reshape(8, 2)


@pytest.fixture
def table():
    table = embedding.Table(2)
    table.insert(EDGES, ROWS)
    return table


def test_no_key_is_reserved_or_truncated(table):
    keys, rows = table.export()
    np.testing.assert_array_equal(keys, np.sort(EDGES))
    np.testing.assert_array_equal(rows, ROWS[np.argsort(EDGES)])
    for ids in (EDGES, EDGES.tolist(), EDGES.astype(np.uint64), EDGES.astype(">i8")):
        np.testing.assert_array_equal(table.lookup(ids), ROWS)
    np.testing.assert_array_equal(table.lookup(EDGES[::-1]), ROWS[::-1])


@pytest.mark.parametrize("jit", [jax.jit, js.jit])
def test_wrapped_keys_pass_through_transformations(table, jit):
    ids = embedding.keys(EDGES)
    np.testing.assert_array_equal(jit(table.lookup)(ids), ROWS)
    by_column = jit(jax.vmap(table.lookup, in_axes=-1, out_axes=1))(ids.reshape(4, 2))
    np.testing.assert_array_equal(by_column, ROWS.reshape(4, 2, 2))
    picked = jit(lambda i: table.lookup(ids[i]))(np.array([7, 3]))
    np.testing.assert_array_equal(picked, ROWS[[7, 3]])
    assert [int(np.asarray(key)) for key in jax.device_put(ids)] == EDGES.tolist()


def test_jax_arrays_are_whole_keys_with_x64(table, x64):
    np.testing.assert_array_equal(jax.jit(table.lookup)(EDGES), ROWS)
    np.testing.assert_array_equal(table.lookup(jnp.array([0, -1], jnp.int32)), ROWS[:2])
    np.testing.assert_array_equal(table.lookup(jnp.uint32(2**31)), ROWS[5])


@pytest.mark.parametrize(
    "call",
    [
        lambda table: jax.jit(table.lookup)(EDGES),
        lambda table: table.erase(jnp.arange(3)),
        lambda table: table.contains([jnp.int32(1)]),
        lambda table: embedding.keys(jnp.arange(3)),
    ],
)
def test_arrays_that_jax_may_have_truncated_are_refused(table, call):
    with pytest.raises(js.SignatureError, match=r'key_dtype="int32".*embedding\.keys'):
        call(table)


def test_narrow_keys_are_the_same_keys():
    narrow, wide = embedding.Table(2, key_dtype=np.int32), embedding.Table(2)
    ids = np.array([-(2**31), -1, 0, 2**31 - 1])
    np.testing.assert_array_equal(jax.jit(narrow.lookup)(ids), wide.lookup(ids))
    narrow.insert(ids, ROWS[:4])
    assert narrow.export()[0].dtype == np.int32
    np.testing.assert_array_equal(narrow.export()[0], ids)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.array([2**31]),
        lambda: np.array([2**64 - 1], np.uint64),
        lambda: [2**64 - 1],
        lambda: jnp.uint32(1),
        lambda: embedding.keys([1]),
        lambda: "cat",
    ],
)
def test_a_narrow_table_refuses_wide_keys(make):
    with pytest.raises(js.SignatureError, match=r"int32|int64"):
        embedding.Table(2, key_dtype="int32").lookup(make())


def test_strings_have_a_stable_hash():
    words = ["", "cat", "café"]
    digests = b"".join(hashlib.blake2b(word.encode(), digest_size=8).digest() for word in words)
    for form in (words, np.array(words), np.array(words, object), [w.encode() for w in words]):
        np.testing.assert_array_equal(embedding.keys(form), np.frombuffer(digests, "<i8"))


@pytest.mark.parametrize("ids", [[1.0], np.ones(2), [True], [2**64], [[1], [2, 3]], None])
def test_other_values_are_not_keys(table, ids):
    with pytest.raises(js.SignatureError, match=r"Table\.lookup: .*key"):
        table.lookup(ids)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 1, 3)])
def test_ids_have_any_shape(shape):
    table = embedding.Table(2, optimizer=embedding.SGD(1.0))
    ids = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    rows = ROWS[ids]
    table.insert(ids, rows)
    table.apply_gradients(ids, 3 * rows)
    np.testing.assert_array_equal(table.lookup(ids), -2 * rows, strict=True)
    np.testing.assert_array_equal(table.contains(ids), np.ones(shape, bool), strict=True)
    assert table.size() == ids.size
    table.erase(ids)
    assert table.size() == 0


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_keys_compare_as_int64_does(name):
    compare, column = getattr(operator, name), EDGES[:, None]
    expected, ids, across = compare(column, EDGES), embedding.keys(column), embedding.keys(EDGES)
    for got in (
        compare(ids, across),
        compare(ids, EDGES.tolist()),
        compare(column, across),
        jax.jit(compare)(ids, across),
        jax.jit(lambda across: compare(column, across))(across),
    ):
        np.testing.assert_array_equal(got, expected, strict=True)
    np.testing.assert_array_equal(compare(0, across), compare(0, EDGES))


def test_padding_is_found_under_jit(table):
    pooled = js.jit(lambda ids: table.lookup(ids, pool="mean", weights=ids != 0))
    np.testing.assert_array_equal(pooled(embedding.keys([[2**32, 0, 0]])), ROWS[3:4])


def test_keys_answer_python_as_arrays_do():
    ids = embedding.keys(EDGES)
    assert 2**32 in ids and 2**33 not in ids and "cat" in embedding.keys([["dog", "cat"]])
    assert [bool(key) for key in ids] == [bool(key) for key in EDGES]
    assert [int(key) for key in sorted(ids)] == sorted(EDGES)
    assert (jax.jit(lambda ids: embedding.keys(list(ids)))(ids) == EDGES).all()
    assert (ids.ndim, ids.size) == (1, 8)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(ids)
    with pytest.raises(TypeError, match="unhashable"):
        set(ids)
    assert None not in (ids, 1) and operator.ne(ids, None) is operator.ne(jnp.zeros(8), None)
    for other in (1.5, [None], jnp.int32(1)):
        with pytest.raises(js.SignatureError, match="Keys =="):
            operator.eq(ids, other)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_where_and_concatenate(transform):
    @transform
    def pick(ids):
        kept = embedding.Keys.where(ids > 0, ids, -(2**40))
        return embedding.Keys.concatenate([kept, ids, [[2**50]] * 4], axis=1)

    wide = EDGES.reshape(4, 2)
    expected = np.hstack([np.where(wide > 0, wide, -(2**40)), wide, [[2**50]] * 4])
    np.testing.assert_array_equal(np.asarray(pick(embedding.keys(wide))), expected)


@pytest.mark.parametrize(
    "convert",
    [
        jnp.asarray,
        jnp.array,
        jnp.int32,
        jnp.unique,
        lambda ids: jnp.array([ids, ids]),
        lambda ids: jnp.stack([ids, ids]),
        lambda ids: jnp.concatenate([ids, ids]),
        lambda ids: jnp.where(True, ids, 0),
        lambda ids: jnp.zeros(8, int).at[:].set(ids),
        lambda ids: jnp.zeros(8, int) + ids,
        lambda ids: jnp.zeros(8, int) == ids,
        lambda ids: jnp.zeros(8)[ids],
        lambda ids: jax.lax.add(ids, ids),
        lambda ids: jax.nn.one_hot(ids, 4),
        lambda ids: np.asarray(ids, np.int32),
        lambda ids: np.array([ids], np.uint32),
        lambda ids: np.asarray(ids, np.float32),
        lambda ids: np.zeros(8, np.int32).__setitem__(..., ids),
        lambda ids: np.copyto(np.zeros(8, np.int32), ids),
        lambda ids: np.full(8, ids, np.int32),
        lambda ids: np.full_like(np.zeros(8, np.int32), ids),
        lambda ids: np.concatenate([ids[:2], ids], dtype=np.int32),
        lambda ids: np.stack([ids], out=np.zeros((1, 8), np.int32)),
        lambda ids: np.asarray(jax.tree.map(np.float32, ids)),
    ],
)
def test_no_conversion_cuts_keys(convert):
    with pytest.raises((TypeError, IndexError, ValueError)):
        convert(embedding.keys(EDGES))


def test_conversions_that_lose_nothing_work(x64):
    ids = embedding.keys(EDGES)
    np.testing.assert_array_equal(jax.jit(jnp.asarray)(ids), EDGES, strict=True)
    np.testing.assert_array_equal(np.asarray(ids, np.uint64), EDGES.view(np.uint64))
    assert np.asarray(ids[:3], np.int32).tolist() == [0, -1, 1]
    assert np.hstack([ids[:3], [5]], dtype=np.int32).tolist() == [0, -1, 1, 5]
    for function in (np.sort, np.unique, np.max, np.shape, lambda x: np.isin(1, x)):
        np.testing.assert_array_equal(function(ids), function(EDGES), strict=True)


def shuffled(key, namespace):
    """The manual's definition, in Python's integers."""
    digest = hashlib.blake2b(namespace.encode(), digest_size=16).digest()
    high, low = divmod(key % 2**64, 2**32)
    for salt in struct.unpack("<4I", digest):
        word = low ^ salt
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            word = (word ^ word >> shift) * factor % 2**32
        low, high = high ^ word, low
    return high << 32 | low


def test_a_namespace_has_a_stable_shuffle():
    expected = [shuffled(key, "site") for key in EDGES.tolist()]
    in_site = functools.partial(embedding.keys, namespace="site")
    for ids in (in_site(EDGES), jax.jit(in_site)(embedding.keys(EDGES))):
        assert np.asarray(ids, np.uint64).tolist() == expected
    assert int(in_site(7)) == -9104234678362577663
    assert in_site("cat") == in_site(int(embedding.keys("cat")))


def test_namespaces_keep_features_apart(table):
    parts = [embedding.keys(np.arange(20_000), namespace=name) for name in (None, "", "a", "b")]
    assert len(np.unique(embedding.Keys.concatenate(parts))) == 80_000
    table.insert(parts[2][:2], ROWS[6:])
    np.testing.assert_array_equal(js.jit(table.lookup)(parts[2][:2]), ROWS[6:])
    for ids in (parts[2][:4].reshape(2, 2), embedding.Keys.concatenate(parts)):
        with pytest.raises(js.SignatureError, match="no longer equal their ids"):
            jax.jit(lambda ids: ids != 0)(ids)
    with pytest.raises(js.SignatureError, match="must be a string"):
        embedding.keys(1, namespace=3)
