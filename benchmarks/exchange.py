"""What one device moves in a step of a sharded embedding table, on 2, 4 and 8 devices.

Each device has 16,384 ids of 2^20 keys, with rows of 64. The bytes are those of the compiled
program's collectives, with each in a loop counted once for every round that the batch takes.
"""

import math
import re

import harness
import jax
import numpy as np

import jaxsplice as js
from jaxsplice import embedding
from jaxsplice.embedding._exchange import room_for
from jaxsplice.embedding._library import library

jax.config.update("jax_num_cpu_devices", 8)

KEYS, DIM, BATCH = 2**20, 64, 2**14
random = np.random.default_rng(0)


@js.jit
def step(table, ids):
    jax.grad(lambda anchor: (table.embed(ids, anchor) ** 2).sum())(0.0)
    table.step()


def rounds(ids, count):
    def fullest(own):
        words = own.astype(np.int64).view(np.uint32).reshape(BATCH, 2)
        wanted, first = np.ones(BATCH, bool), np.zeros(1, np.int32)
        return int(library().route(words, wanted, first, lengths=(BATCH,), shards=count)[1].max())

    return math.ceil(max(map(fullest, np.split(ids, count))) / room_for(len(ids), count))


def sizes(ids, count):
    """The bytes that a device receives from the others, and those of its temporaries."""
    mesh = jax.make_mesh(
        (count,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:count]
    )
    table = embedding.Table(DIM, key_dtype="int32", mesh=mesh)
    program = step.lower(table, jax.device_put(ids, jax.NamedSharding(mesh, jax.P("x")))).compile()
    moved = 0
    for results, kind in re.findall(r" = (.*?) (all-[a-z-]+|reduce-scatter)\(", program.as_text()):
        arrays = re.findall(r"[a-z](\d+)\[([\d,]*)\]", results)
        size = sum(
            int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", s))) for bits, s in arrays
        )
        moved += size * (rounds(ids, count) if kind == "all-to-all" else 1)
    return moved * (count - 1) / count, program.memory_analysis().temp_size_in_bytes


if __name__ == "__main__":
    odds = np.arange(1, KEYS + 1) ** -1.05
    for name, chances in (("Zipf", odds / odds.sum()), ("uniform", None)):
        ids = random.choice(KEYS, 8 * BATCH, p=chances).astype(np.int32)
        found = {count: sizes(ids[: count * BATCH], count) for count in (2, 4, 8)}
        for count, (moved, _) in found.items():
            harness.figure(f"bytes a device moves, {count} devices, {name}", moved / 1e6, "MB")
        moved, temporaries = np.divide(found[8], found[2])
        harness.figure(f"the same, 8 devices against 2, {name}", moved, "x", at_most=2)
    harness.figure("a device's temporaries, 8 devices against 2", temporaries, "x")
