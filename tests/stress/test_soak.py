"""Long use gives nothing wrong, and memory, threads and descriptors stay level. See `make soak`."""

import contextlib
import ctypes
import dataclasses
import gc
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_programs import check_sessions
from resources import PythonStore, library

import jaxsplice as js

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

THREADS, ROUNDS = 8, 5
FAILURE = (jax.errors.JaxRuntimeError, ValueError)
SOURCE = """
void step(js::Context& context, int32_t x, int32_t& y) {
  if (x < 0) throw std::domain_error("negative");
  y = *context.scratch<int32_t>(1) = x + 1;
}
"""
SIGNATURE = "step(x: i32) -> i32"


@dataclasses.dataclass(frozen=True)
class Usage:
    mebibytes: float
    threads: int
    descriptors: int


def usage():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    resident = re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    threads, descriptors = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
    return Usage(round(int(resident) / 1024, 1), threads, descriptors)


def assert_steady(title, work, *, mebibytes):
    """Each thread runs `work` once a round. A first round, which is not counted, fills caches."""
    with ThreadPoolExecutor(THREADS) as pool:
        seen = []
        for _ in range(1 + ROUNDS):
            for running in [pool.submit(work) for _ in range(THREADS)]:
                running.result()
            seen.append(usage())
    print(f"\n{title}", *seen, sep="\n  ")
    assert seen[-1].mebibytes - seen[0].mebibytes <= mebibytes
    assert seen[-1].threads <= seen[0].threads
    assert seen[-1].descriptors <= seen[0].descriptors


def host_step(x):
    if x < 0:
        raise ValueError("negative")
    return x + 1


def test_ten_million_calls():
    native, host = js.native(SOURCE, SIGNATURE).step, js.host(SIGNATURE)(host_step)
    store, python_store = library().Store(), PythonStore()

    def body(_, x):
        store.push(x)
        js.tap(lambda x: None, x)
        return host(native(x)) + 0 * python_store.peek()

    steps = 10_000_000 // (5 * THREADS * ROUNDS)
    loop = js.jit(lambda x: jax.lax.fori_loop(0, steps, body, x))

    def work():
        assert loop(0) == 2 * steps
        for x in range(500):
            assert host(native(x)) == x + 2
            store.push(x)
        js.sync()

    assert_steady("10 million calls", work, mebibytes=8)


def test_two_thousand_ops_made_and_dropped():
    def work():
        for _ in range(2000 // (2 * THREADS * ROUNDS)):
            ballast = np.ones(2**18, np.int32)  # 1 MiB, which stays if the op does.
            host = js.host(SIGNATURE)(lambda x, ballast=ballast: x + ballast[0])
            native = js.native(SOURCE, SIGNATURE).step
            assert jax.jit(lambda x, f=host, g=native: f(g(x)))(1) == 3

    assert_steady("2,000 ops", work, mebibytes=32)


def test_ten_thousand_failures():
    ops = [js.native(SOURCE, SIGNATURE).step, js.host(SIGNATURE)(host_step)]
    stores = [library().Store(), PythonStore()]
    bad = jnp.int32(-1)

    def work():
        for _ in range(-(-10_000 // (4 * THREADS * ROUNDS))):
            for op in ops:
                with pytest.raises(FAILURE, match="negative"):
                    op(bad).block_until_ready()
                assert op(1) == 2
            for store in stores:
                with pytest.raises(FAILURE, match="asked to fail"):
                    store.fail(bad)
                    js.sync()
                with contextlib.suppress(*FAILURE):
                    js.sync()
                assert store.peek() == 0

    assert_steady("10,000 failures", work, mebibytes=8)


@pytest.mark.parametrize("part", range(80))
def test_twenty_thousand_random_programs(part):
    check_sessions(range(25 * (part + 1), 25 * (part + 2)), programs_each=10, threads=1 + part % 3)
    jax.clear_caches()  # Each compiled program maps memory, and a process may have 65,530 maps.
