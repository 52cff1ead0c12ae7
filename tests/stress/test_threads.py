"""Each threaded part, used from several threads at once. `make sanitize` runs this for races."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from resources import PythonStore, library
from support import FAILURE

import jaxsplice as js
from jaxsplice import embedding

THREADS = 4
SOURCE = """
void roots(float x, float& y) {
  if (x < 0) throw std::domain_error("negative");
  y = __builtin_sqrtf(x);
}
void table(js::Context& context, js::In<float, 1> x, js::Out<float, 2> out) {
  context.parallel_for(x.size(), [&](int64_t i) {
    float* row = context.scratch<float>(x.size());
    context.parallel_for(x.size(), 16, [&](int64_t j) { row[j] = x(i) - 2 * x(j); });
    for (int64_t j = 0; j < x.size(); ++j) out(i, j) = row[j];
  });
}
"""


def together(work, rounds):
    start = threading.Barrier(THREADS)

    def repeat(thread):
        start.wait()
        for turn in range(rounds):
            work(thread, turn)
        js.sync()

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(repeat, range(THREADS)))


@pytest.fixture(scope="module")
def lib():
    return js.native(SOURCE, "roots(x: f32) -> f32", "table(x: f32[n]) -> f32[n, n]")


def test_split_batches_and_their_failures(lib):
    x = np.arange(200_000, dtype=np.float32)

    def work(thread, turn):
        np.testing.assert_array_equal(lib.roots(x + thread), np.sqrt(x + thread))
        with pytest.raises(FAILURE, match="negative"):
            lib.roots(np.where(x % 20_000 == 19_999, -1, x)).block_until_ready()

    together(work, 10)


def test_nested_loops_with_scratch(lib):
    def work(thread, turn):
        x = np.arange(200, dtype=np.float32) + thread
        np.testing.assert_array_equal(lib.table(x), x[:, None] - 2 * x)

    together(work, 10)


def test_a_serial_library_runs_one_call_at_a_time():
    source = "static volatile int total; void count(int32_t x, int32_t& y) { y = total += x; }"
    count = js.native(source, "count(x: i32) -> i32", parallel=False).count
    together(lambda *_: count(np.ones(50_000, np.int32)).block_until_ready(), 10)
    assert count(0) == THREADS * 10 * 50_000


def test_host_ops_are_made_called_and_dropped():
    shared = js.host("(x: f32[n]) -> f32[n]")(np.negative)
    x = np.ones((100, 4), np.float32)

    def work(thread, turn):
        own = js.host("(x: f32[n]) -> f32[n]")(lambda x: x + thread)
        np.testing.assert_array_equal(own(shared(x)), thread - x)

    together(work, 3)


@pytest.mark.parametrize("language", ["c++", "python"])
def test_reads_and_writes_of_one_object(language):
    store = (library().Store if language == "c++" else PythonStore)(dim=2)
    ids, rows = np.zeros(2000, np.int32), np.ones((2000, 2), np.float32)

    def work(thread, turn):
        store.add(ids, rows)
        seen = np.asarray(store.lookup(ids[:500], 0.0))
        assert (seen == seen[0, 0]).all() and seen[0, 0] % 2000 == 0

    together(work, 20)
    assert store.lookup(0, 0.0)[0] == THREADS * 20 * 2000


def test_closing_an_object_that_other_threads_read():
    stores = [library().Store(dim=64) for _ in range(10)]
    ids = np.zeros(5000, np.int32)
    meet = threading.Barrier(THREADS, timeout=120)

    def work(thread, turn):
        meet.wait()
        for _ in range(3):
            with contextlib.suppress(js.Error, *FAILURE):
                assert not np.asarray(stores[turn].lookup(ids, 0.0)).any()
            if thread == 0:
                stores[turn].close()
        with contextlib.suppress(*FAILURE):
            js.sync()

    together(work, len(stores))
    with pytest.raises(js.Error, match="closed"):
        stores[0].peek()


def test_a_table_is_trained_read_and_saved_at_once(tmp_path):
    options = {"optimizer": embedding.SGD(1.0), "initializer": embedding.Zeros()}
    table = embedding.Table(16, key_dtype="int32", **options)
    bounded = embedding.Table(16, key_dtype="int32", capacity=5000, admit_after=2)
    ids = np.arange(20_000, dtype=np.int32) % 10_000
    ones = np.ones((len(ids), 16), np.float32)

    def work(thread, turn):
        table.apply_gradients(ids, ones)
        rows = np.asarray(table.lookup(ids))
        assert (rows == rows[0, 0]).all()
        table.lookup(ids.reshape(-1, 10), pool="mean")
        own = ids + 10_000 * (1 + thread)
        table.insert(own, ones)
        assert np.asarray(table.contains(own)).all()
        table.erase(own)
        bounded.apply_gradients(own + turn, ones)
        if turn == 1:
            table.save(tmp_path / str(thread))

    together(work, 3)
    assert (table.size(), bounded.size()) == (10_000, 5000)
    np.testing.assert_array_equal(table.lookup(ids), -2 * THREADS * 3 * ones)
