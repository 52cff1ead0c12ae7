"""What a table knows of each row's last write, and the defaults of unseen keys."""

import platform
from pathlib import Path

import jax
import numpy as np
import pytest
from support import run_python

import jaxsplice as js
from jaxsplice import embedding

SHARDED = pytest.param(True, marks=pytest.mark.several_devices)
ONES = np.ones((2, 2), np.float32)


def new_table(sharded=False, optimizer=embedding.SGD(1.0)):  # noqa: B008
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices()[:2]) if sharded else None
    return embedding.Table(2, optimizer=optimizer, initializer=embedding.Zeros(), mesh=mesh)


def keys(table, **options):
    return table.export(**options)[0].tolist()


@pytest.mark.parametrize("sharded", [False, SHARDED])
def test_export_since_and_expire(sharded, tmp_path):
    table = new_table(sharded)
    table.insert([1, 2], ONES)
    start = table.steps()
    table.insert([3, 4], ONES)
    assert table.steps() == start == 0
    assert keys(table, since=start) == [3, 4]
    table.apply_gradients([2, 5], ONES)
    mark = table.steps()
    assert keys(table, since=mark) == []
    table.apply_gradients([5, 6], ONES)
    np.testing.assert_equal(table.export(since=mark), ([5, 6], [[-2, -2], [-1, -1]]))

    table.save(tmp_path)
    for each in (table, embedding.Table.load(tmp_path)):
        assert keys(each, since=start) == [2, 3, 4, 5, 6]
        for age, kept in ((3, [1, 2, 3, 4, 5, 6]), (2, [2, 5, 6]), (1, [5, 6]), (0, [])):
            each.expire(older_than=age)
            assert keys(each) == kept


@pytest.mark.parametrize("sharded", [False, SHARDED])
def test_a_mark_from_a_jitted_step_misses_no_later_insert(sharded):
    table = new_table(sharded)
    mark = js.jit(embedding.Table.steps)(table)
    table.insert([1, 2], ONES)
    assert table.steps() == mark
    assert keys(table, since=mark) == [1, 2]


def test_rows_that_are_not_finite_are_counted(tmp_path):
    table = new_table(optimizer=embedding.Adagrad(1.0))
    for _ in range(2):
        table.apply_gradients([1, 2], [[np.nan, 0], [0, 1]])
    table.apply_gradients([3, 4], [[1e30, 0], [0, 1]])  # Only the optimizer's sum overflows.
    table.insert([5, 6], [[0, np.inf], [0, 0]])
    table.save(tmp_path)
    assert table.stats()["non_finite"] == embedding.Table.load(tmp_path).stats()["non_finite"] == 3
    table.erase([1, 2])
    table.insert([5, 6], ONES)
    assert table.stats()["non_finite"] == 1


@pytest.mark.parametrize("sharded", [False, SHARDED])
def test_defaults_stand_in_for_unseen_keys(sharded):
    table = new_table(sharded)
    table.insert([1, 2], ONES)
    tables = embedding.Collection(dict.fromkeys("abc", table), pool={"c": "sum"})
    rows = tables.lookup(dict.fromkeys("abc", (1, 9)), default={"a": 7.0, "c": [2, 3]})
    expected = {"a": [[1, 1], [7, 7]], "b": [[1, 1], [0, 0]], "c": [3, 4]}
    assert {name: each.tolist() for name, each in rows.items()} == expected


def test_a_checkpoint_of_version_1_counts_as_just_written():
    table = embedding.Table.load(Path(__file__).parent / "checkpoint-v1")
    before = keys(table)
    table.expire(older_than=1)
    assert keys(table, since=table.steps()) == before != []


def test_a_checkpoint_of_version_2_opens():
    """Its table was given [1, 2] by insert, [2, 3] by a step, and then [3, 4] by another."""
    table = embedding.Table.load(Path(__file__).parent / "checkpoint-v2")
    assert [keys(table, since=step) for step in range(3)] == [[1, 2, 3, 4], [3, 4], []]
    table.apply_gradients([1, 2], 0 * ONES)  # SGD(1.0, weight_decay=0.5)
    np.testing.assert_array_equal(table.export()[1][:, 0], [0.5, -0.25, -1.5, -1])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes only glibc's malloc")
def test_tables_need_no_compiler_and_many_small_reads_tune_the_allocator():
    code = """
        import ctypes, resource
        from jaxsplice import embedding

        libc = ctypes.CDLL(None)
        libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

        def faults_of_a_block_used_again():
            for _ in range(2):
                before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
                libc.free(ctypes.memset(libc.malloc(2**25 + 2**20), 1, 2**25))
            return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

        tables = [embedding.Table(64) for _ in range(10)]
        assert faults_of_a_block_used_again() >= 16
        for table in tables:
            table.lookup(np.arange(4096), default=0.0).block_until_ready()
        assert faults_of_a_block_used_again() < 16
    """
    run_python(code, env={"CXX": "absent"})
