"""The embedding table against TensorFlow's DenseHashTable, and a dense array with no hashing.

    python benchmarks/embedding.py [lookup] [step] [insert] [memory] [scale]

A table holds 2^20 random keys with rows of 64. Times are for a batch of 65,536 ids, and batches
take turns so that none stays in the cache. A step is a lookup, the gradient of a squared error,
and SGD.
"""

import functools
import itertools
import os
import sys

import harness
import jax
import jax.numpy as jnp
import numpy as np

import jaxsplice as js
from jaxsplice import embedding

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

KEYS, DIM, BATCH, BATCHES, RATE = 2**20, 64, 2**16, 16, 1e-5
PEER = "DenseHashTable"
random = np.random.default_rng(0)
ROWS = random.normal(size=(BATCH, DIM)).astype(np.float32)


@functools.cache
def tensorflow():
    return harness.optional("tensorflow")


@functools.cache
def resident_keys(count):
    return random.integers(1, 2**63, count)  # DenseHashTable reserves 0 and -1 below.


def draw(distribution, count=KEYS):
    """Batches of positions among the resident keys."""
    if distribution == "uniform":
        return random.integers(count, size=(BATCHES, BATCH))
    odds = np.arange(1, count + 1) ** -1.05
    return random.permutation(count)[random.choice(count, (BATCHES, BATCH), p=odds / odds.sum())]


def in_turn(function, batches):
    turns = itertools.cycle(batches)
    return lambda: function(next(turns))


def our_batches(keys):
    return [jax.device_put(embedding.keys(batch)) for batch in keys]


def their_batches(keys):
    return [tensorflow().constant(batch) for batch in keys]


def fill(table, batches, rows):
    for batch in batches:
        table.insert(batch, rows)
    js.sync()
    return table


@functools.cache
def our_table(count):
    table = embedding.Table(DIM, optimizer=embedding.SGD(RATE))
    return fill(table, resident_keys(count).reshape(-1, BATCH), jnp.asarray(ROWS))


def their_empty_table():
    tf = tensorflow()
    return tf.lookup.experimental.DenseHashTable(
        tf.int64,
        tf.float32,
        tf.zeros(DIM),
        empty_key=0,
        deleted_key=-1,
        initial_num_buckets=2 * KEYS,
        experimental_is_anonymous=True,  # Otherwise it is never freed.
    )


@functools.cache
def their_table():
    keys = their_batches(resident_keys(KEYS).reshape(-1, BATCH))
    return fill(their_empty_table(), keys, tensorflow().constant(ROWS))


def loss(rows, target):
    return ((rows - target) ** 2).sum()


@js.jit
def step_with_apply(table, ids, target):
    table.apply_gradients(ids, jax.grad(loss)(table.lookup(ids), target))


@js.jit
def step_with_embed(table, ids, target):
    jax.grad(lambda anchor: loss(table.embed(ids, anchor), target))(0.0)
    table.step()


def our_step(step, positions, count=KEYS):
    table, target = our_table(count), jnp.asarray(ROWS)

    def run(ids):
        step(table, ids, target)
        js.sync()

    return in_turn(run, our_batches(resident_keys(count)[positions]))


def dense_step(positions):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(table, ids, target):
        return table.at[ids].add(-RATE * jax.grad(loss)(table[ids], target))

    table, target = jnp.ones((KEYS, DIM)), jnp.asarray(ROWS)

    def run(ids):
        nonlocal table
        table = step(table, ids, target)
        return table

    return in_turn(run, [jnp.asarray(batch, jnp.int32) for batch in positions])


def their_step(positions):
    tf, table = tensorflow(), their_table()
    target = tf.constant(ROWS)

    @tf.function
    def step(ids):
        distinct, where = tf.unique(ids)
        rows = table.lookup(distinct)
        gradients = 2 * (tf.gather(rows, where) - target)
        summed = tf.math.unsorted_segment_sum(gradients, where, tf.size(distinct))
        table.insert(distinct, rows - RATE * summed)

    return in_turn(step, their_batches(resident_keys(KEYS)[positions]))


def report_against_tensorflow(case, ours, timings, faster):
    if PEER in timings:
        harness.report(case, ours, PEER, timings[PEER], faster=faster)
    else:
        harness.missing(case, "tensorflow")


def lookup():
    dense = np.ones((KEYS, DIM), np.float32)
    for distribution in ("uniform", "Zipf"):
        positions = draw(distribution)
        keys = resident_keys(KEYS)[positions]
        works = {
            "ours": in_turn(js.jit(our_table(KEYS).lookup), our_batches(keys)),
            "np.take": in_turn(lambda ids: np.take(dense, ids, axis=0), positions),
        }
        if tf := tensorflow():
            works[PEER] = in_turn(tf.function(their_table().lookup), their_batches(keys))
        timings = harness.measure(works, calls=6)
        case = f"lookup, {distribution}"
        report_against_tensorflow(case, timings["ours"], timings, faster=3)
        harness.report(case, timings["ours"], "np.take", timings["np.take"])


def step():
    for distribution in ("uniform", "Zipf"):
        positions = draw(distribution)
        works = {
            "apply_gradients": our_step(step_with_apply, positions),
            "embed": our_step(step_with_embed, positions),
            "dense": dense_step(positions),
        }
        if tensorflow():
            works[PEER] = their_step(positions)
        timings = harness.measure(works, calls=6)
        for way in ("apply_gradients", "embed"):
            case = f"step with {way}, {distribution}"
            report_against_tensorflow(case, timings[way], timings, faster=None)
            harness.report(case, timings[way], "dense array", timings["dense"], faster=0.6)


def insert():
    def presized():
        table = embedding.Table(DIM)
        table.reserve(KEYS)
        js.sync()
        return table

    keys = resident_keys(KEYS).reshape(-1, BATCH)
    ours = our_batches(keys), jnp.asarray(ROWS)
    ways = {"presized": (presized, ours), "growing": (lambda: embedding.Table(DIM), ours)}
    if tf := tensorflow():
        ways[PEER] = their_empty_table, (their_batches(keys), tf.constant(ROWS))
    samples = {name: [] for name in ways}
    for _ in range(6):
        for name, (make, arguments) in ways.items():
            table = make()
            samples[name].append(harness.sample(functools.partial(fill, table, *arguments)))
            if name != PEER:
                table.close()
    timings = {name: harness.median(each[1:], len(keys)) for name, each in samples.items()}
    report_against_tensorflow("insert, presized", timings["presized"], timings, faster=1.5)
    report_against_tensorflow(
        "insert, growing, against a presized peer", timings["growing"], timings, faster=None
    )


def memory():
    rows, batches = jnp.asarray(ROWS), our_batches(resident_keys(KEYS).reshape(-1, BATCH))
    for optimizer, copies in ((embedding.SGD(RATE), 1), (embedding.Adam(RATE), 3)):
        case = f"peak memory while growing, {type(optimizer).__name__}"

        def grow(optimizer=optimizer):
            with embedding.Table(DIM, optimizer=optimizer) as table:
                for batch in batches:
                    table.apply_gradients(batch, rows)
            js.sync()

        grow()
        if (peak := harness.peak_memory(grow)) is not None:
            payload = KEYS * DIM * 4 * copies
            harness.figure(case, peak / payload, "x rows and state", at_most=1.25)


def scale():
    for distribution in ("uniform", "Zipf"):
        small, large = (
            our_step(step_with_apply, draw(distribution, count), count)
            for count in (KEYS, 10 * KEYS)
        )
        case = f"step with ten times the keys, {distribution}"
        harness.compare(case, large, {"2^20 keys": small}, faster=0.7, calls=6)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (lookup, step, insert, memory, scale)}
    for name in sys.argv[1:] or cases:
        cases[name]()
