import copy
import math
import pickle
import sys

import jax
import numpy as np
import optax
import pytest
from support import run_python

import jaxsplice as js
from jaxsplice import embedding


def test_an_unseen_row_depends_only_on_the_seed_and_the_key():
    ids = np.arange(6) << 40
    first, second, other = (embedding.Table(5, seed=seed) for seed in (1, 1, 2))
    rows = np.asarray(first.lookup(ids))
    assert first.size() == 0
    second.apply_gradients(ids[::-1], np.zeros((6, 5)))
    np.testing.assert_array_equal(second.export()[1], rows)
    assert len(np.unique([rows, other.lookup(ids)])) == 60


@pytest.mark.parametrize(
    ("initializer", "cdf"),
    [
        (embedding.Normal(2.0), np.vectorize(lambda x: (1 + math.erf(x / 8**0.5)) / 2)),
        (embedding.Uniform(-1, 3), lambda x: (x + 1) / 4),
        (embedding.Uniform(2), lambda x: (x + 2) / 4),
    ],
)
def test_initial_rows_are_independent_draws(initializer, cdf):
    rows = np.asarray(embedding.Table(9, initializer=initializer).lookup(np.arange(20_000)))
    # Kolmogorov-Smirnov at one in a thousand, for each column.
    distance = np.abs(cdf(np.sort(rows, axis=0)) - np.linspace(0, 1, len(rows))[:, None])
    assert distance.max() < 1.95 / len(rows) ** 0.5
    centred = rows - rows.mean()
    neighbours = np.hstack([centred[1:], centred[:-1], centred[1:] ** 2])
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(27)).max() < 0.04


def test_growth_and_erasure_lose_nothing():
    random = np.random.default_rng(0)
    ids = np.concatenate([random.integers(-(2**63), 2**63, 150_000), np.arange(150_000) << 32])
    rows = random.normal(size=(len(ids), 3)).astype(np.float32)
    table = embedding.Table(3, initializer=embedding.Zeros())
    for part in np.split(np.arange(len(ids)), 10):
        table.insert(ids[part], rows[part])
    table.erase(ids[::3])
    rows[::3] = 0
    np.testing.assert_array_equal(table.lookup(ids), rows)
    np.testing.assert_array_equal(table.contains(ids), np.arange(len(ids)) % 3 != 0)
    assert table.size() == 200_000


def test_the_last_of_repeated_rows_wins():
    table = embedding.Table(1)
    positions = np.arange(50_000)
    table.insert(positions % 10_000, positions[:, None])
    np.testing.assert_array_equal(table.export()[1][:, 0], positions[-10_000:])


def test_bytes_stay_near_those_of_the_rows():
    table, rows = embedding.Table(64), np.zeros((8192, 64), np.float32)
    for batch in range(1, 25):
        table.insert(np.arange(8192) + 8192 * batch, rows)
        if batch > 8:
            assert 1 < table.stats()["bytes"] / (batch * rows.nbytes) < 1.25


def test_reserving_keeps_the_contents_and_makes_the_room():
    table = embedding.Table(64, capacity=10_000)
    table.insert([1], np.ones((1, 64)))
    table.reserve(50_000)
    assert 1 < table.stats()["bytes"] / (10_000 * 256) < 1.25
    np.testing.assert_array_equal(table.export()[1], np.ones((1, 64)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_running_out_of_memory_leaves_the_table_whole():
    run_python("""
        import resource
        import pytest
        from jaxsplice import embedding

        table = embedding.Table(1024, optimizer=embedding.Adam(0.1), admit_after=2)
        rows = jnp.ones((1024, 1024))
        failure = (jax.errors.JaxRuntimeError, ValueError)

        def write(batch):
            table.apply_gradients(np.arange(1024) // 2 + 512 * batch, rows)
            js.sync()

        write(0)
        table.stats()
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**26, limits[1]))
        with pytest.raises(failure, match="out of memory; the table is unchanged"):
            for batch in range(1, 100):
                write(batch)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert table.size() == 512 * batch
        write(batch)

        after_failure = table.export()
        table = embedding.Table(1024, optimizer=embedding.Adam(0.1), admit_after=2)
        for again in range(batch + 1):
            write(again)
        np.testing.assert_equal(after_failure, table.export())

        with pytest.raises(failure, match="out of memory"):
            table.reserve(2**31 - 1)
            js.sync()
        np.testing.assert_equal(after_failure, table.export())
    """)


def test_tables_that_differ_only_in_settings_share_a_trace():
    traces = []

    @js.jit
    def read(table):
        traces.append(table)
        return table.lookup([1])

    assert read(embedding.Table(2, seed=1)).any()
    assert not read(embedding.Table(2, initializer=embedding.Zeros())).any()
    assert len(traces) == 1


def test_a_closed_table_is_an_error():
    with embedding.Table(2) as table:
        table.insert([1], [[1, 2]])
    with pytest.raises(js.Error, match="closed"):
        table.lookup([1]).block_until_ready()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: embedding.Table(0), "'dim' must be an integer from 1"),
        (lambda t: embedding.Table(2, capacity=0), "'capacity'"),
        (lambda t: embedding.Table(2, eviction="fifo"), "'lru' or 'lfu'"),
        (lambda t: embedding.Table(2, key_dtype="float32"), "'int64' or 'int32'"),
        (lambda t: embedding.Table(2, optimizer=optax.sgd(1.0)), r"embedding\.SGD"),
        (lambda t: embedding.Table(2, axis="x"), "needs mesh="),
        (lambda t: embedding.SGD(optax.constant_schedule(1.0)), r"step\(learning_rate="),
        (lambda t: embedding.Adam(0.1, b1=1), "'b1'.*below 1"),
        (lambda t: embedding.Normal(float("nan")), "'stddev'"),
        (lambda t: embedding.Uniform(2, 1), "'high'"),
        (lambda t: t.insert([1, 2], np.ones((1, 2))), r"shape \(1, 2\), but needs \(2, 2\)"),
        (lambda t: t.apply_gradients([1], [[1j, 0]]), "real numbers"),
        (lambda t: t.step(learning_rate=np.ones(2)), "'learning_rate' has shape"),
        (lambda t: t.lookup([1], pool="max"), "'sum', 'mean' or None"),
        (lambda t: t.lookup(1, pool="sum"), "at least one axis"),
        (lambda t: t.lookup([1], pool="sum", weights=[1, 2]), "'weights' has shape"),
        (lambda t: t.embed([1], 3), "'anchor' holds no float"),
        (lambda t: jax.jit(t.export)(), "export is eager only"),
        (lambda t: jax.jit(lambda: t.save("unused"))(), "save is eager only"),
        (pickle.dumps, r"table\.save"),
        (copy.deepcopy, r"table\.save"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(js.Error, match=message):
        call(embedding.Table(2))
