"""A js.jit step with one method call, against the same step without it.

It runs once with one CPU device present and once with two, on the main thread and on another.
"""

import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import harness
import jax
from calls import jitted, lib, small
from jax.experimental import io_callback

import jaxsplice as js


def steps(where, counts):
    counter = lib.Counter()

    def step_with(first):
        return lambda xs: [first(xs[0]), *(0.5 * x + 1 for x in xs[1:])]

    def ordered(x):
        return io_callback(lambda x: x, x, x, ordered=True)

    for count in counts:
        target = 2.5 if count == 1 else 1.1
        leaves = [small + i for i in range(count)]
        works = {
            "method": jitted(step_with(counter.scale), leaves, js.jit),
            "passed": functools.partial(
                js.jit(lambda c, xs: step_with(c.scale)(xs)), counter, leaves
            ),
            "pure": jitted(step_with(lambda x: 0.5 * x + 1), leaves),
            "io": jitted(step_with(ordered), leaves),
        }
        # Waiting for one leaf waits for the step, without timing a walk over all of them.
        times = harness.measure({n: lambda w=w: w()[0] for n, w in works.items()}, rounds=21)
        case = (
            f"js.jit step with a method call, {count} {'leaf' if count == 1 else 'leaves'}{where}"
        )
        harness.report(case, times["method"], "the step without it", times["pure"], at_most=target)
        passed = "the same, with the handle as an argument"
        harness.report(
            passed, times["passed"], "the step without it", times["pure"], at_most=target
        )
        if not where:
            harness.report(case, times["method"], "ordered io_callback", times["io"])


if __name__ == "__main__":
    several = jax.device_count() > 1
    where = ", 2 devices" if several else ""
    steps(where, [1, 200])
    with ThreadPoolExecutor(1) as thread:
        thread.submit(steps, f"{where}, other thread", [1]).result()
    if not several:
        environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2"}
        subprocess.run([sys.executable, __file__], env=environment, check=True)
