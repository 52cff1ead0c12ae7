"""What JAX spends in Python on an op's derivative, against jax.ffi with a custom_vjp."""

import tempfile
from pathlib import Path

import harness
import jax
import jax.numpy as jnp
from building import KERNEL, SIGNATURE, handler_by_hand

import jaxsplice as js

CALLS = 50


def compare(by_hand):
    # The derivative is not the kernel's. It only gives the rules one foreign call each.
    ours = js.native(KERNEL, SIGNATURE).scale
    backward = js.native(KERNEL, SIGNATURE).scale
    ours.defvjp(lambda x: (ours(x), None), lambda _, g: (backward(g),))
    theirs = jax.custom_vjp(lambda x: by_hand(x))
    theirs.defvjp(lambda x: (by_hand(x), None), lambda _, g: (by_hand(g),))
    x = jnp.ones(16, jnp.float32)

    def gradient(op, calls):
        def loss(x):
            for _ in range(calls):
                x = op(x)
            return x.sum()

        return jax.grad(loss)

    def lowered(op):
        return lambda: jax.jit(gradient(op, CALLS)).lower(x) and None

    def eager(op):
        function = gradient(op, 1)
        return lambda: function(x)

    for case, work in (
        (f"trace and lower a gradient of {CALLS} calls", lowered),
        ("eager grad", eager),
    ):
        peer = {"jax.ffi with custom_vjp": work(theirs)}
        harness.compare(case, work(ours), peer, at_most=1.5, rounds=15)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        compare(handler_by_hand(Path(temporary)))
