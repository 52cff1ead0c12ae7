"""What one call costs: native ops, host ops, callbacks, methods and taps, each beside its peer."""

import dataclasses
import tempfile
from pathlib import Path

import harness
import jax
import jax.numpy as jnp
import numpy as np
from building import KERNEL, SIGNATURE, handler_by_hand
from jax.experimental.buffer_callback import buffer_callback

import jaxsplice as js

COUNTER = """
struct Counter {
  int64_t calls = 0;
  void scale(js::In<float, 1> x, js::Out<float, 1> y) { ++calls, ::scale(x, y); }
};
"""

lib = js.native(KERNEL + COUNTER, SIGNATURE, "class Counter()", f"Counter.{SIGNATURE}")
small, large = jnp.ones(16, jnp.float32), jnp.ones(2**24, jnp.float32)


def jitted(function, x=small, jit=jax.jit):
    compiled = jit(lambda x: function(x))
    return lambda: compiled(x)


def scanned(function, steps, x=small):
    return jitted(lambda x: jax.lax.scan(lambda x, _: (function(x), None), x, length=steps)[0], x)


def per_step(works):
    """Times scans of different lengths together. Each is a pair of a function and its steps."""
    timings = harness.measure({name: scanned(*work) for name, work in works.items()}, rounds=15)
    return {
        name: dataclasses.replace(timing, seconds=timing.seconds / works[name][1])
        for name, timing in timings.items()
    }


def native_calls(folder):
    by_hand, counter = handler_by_hand(folder), lib.Counter()
    works = {"op": lib.scale, "ffi": by_hand, "method": counter.scale}
    times = per_step({name: (function, 10_000) for name, function in works.items()})
    case = "native op on 16 floats inside scan"
    harness.report(case, times["op"], "jax.ffi", times["ffi"], at_most=1.05)
    case = "C++ method inside scan"
    harness.report(case, times["method"], "stateless op", times["op"], at_most=3)

    works = {
        "jit": jitted(lib.scale),
        "ffi": jitted(by_hand),
        "eager": lambda: lib.scale(small),
        "method": lambda: counter.scale(small),
    }
    times = harness.measure(works, rounds=31)
    harness.report("native op as a jitted call", times["jit"], "jax.ffi", times["ffi"], at_most=1.1)
    harness.report("native op called eagerly", times["eager"], "jitted", times["jit"], at_most=2)
    harness.report("eager method call", times["method"], "jitted op", times["jit"], at_most=4)


def host_calls():
    def negate(x, out):
        np.negative(x, out=out)

    def buffered(x):
        def callback(context, out, x):
            negate(np.asarray(x), np.asarray(out))

        return buffer_callback(callback, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    def with_callback(pure_callback):
        return lambda x: pure_callback(lambda x: np.negative(np.asarray(x)), x, x)

    host = js.host("(x: f32[n]) -> f32[n]")(np.negative)
    filling = js.host("(x: f32[n]) -> f32[n]", out=True)(negate)
    theirs, ours = with_callback(jax.pure_callback), with_callback(js.pure_callback)
    times = per_step(
        {
            "host": (host, 5000),
            "ours": (ours, 5000),
            "buffer": (buffered, 2000),
            "jax": (theirs, 200),
        }
    )
    case = "host op on 16 floats inside scan"
    harness.report(case, times["host"], "jax.pure_callback", times["jax"], faster=50)
    harness.report(case, times["host"], "buffer_callback", times["buffer"], faster=2.5)
    case = "js.pure_callback on 16 floats inside scan"
    harness.report(case, times["ours"], "jax.pure_callback", times["jax"], faster=25)
    harness.report(case, times["ours"], "buffer_callback", times["buffer"])

    peer = {"buffer_callback": jitted(buffered, large)}
    harness.compare("host op with out=True on 64 MiB", jitted(filling, large), peer, at_most=1.1)
    peer = {"jax.pure_callback": jitted(theirs, large)}
    harness.compare("js.pure_callback on 64 MiB", jitted(ours, large), peer, at_most=1)


def taps():
    def ignore(*values):
        pass

    times = per_step(
        {
            "tap": (lambda x: (js.tap(ignore, x), x + 1)[1], 5000),
            "debug": (lambda x: (jax.debug.callback(ignore, x, ordered=True), x + 1)[1], 200),
        }
    )
    peer = "ordered jax.debug.callback"
    harness.report("tap inside scan", times["tap"], peer, times["debug"], faster=30)

    def after(y):
        body = jax.jit(
            lambda y: jax.lax.scan(lambda *_: (js.tap(ignore, after=y), None), None, length=20_000)
        )
        return lambda: (body(y), js.sync())[1]

    peer = {"64 bytes": after(small)}
    harness.compare(
        "tap with after= 64 MiB", after(large), peer, at_most=1.1, per=20_000, rounds=15
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        native_calls(Path(temporary))
    host_calls()
    taps()
