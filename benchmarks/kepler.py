"""Kepler's equation for a million orbits, against exoplanet-core, jaxoplanet and pure JAX.

It runs on every core, and then on one, as exoplanet-core uses only one.
"""

import math
import os
import subprocess
import sys
from pathlib import Path

import harness
import jax
import jax.numpy as jnp
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "kepler"))
from solver import eccentric_anomaly, true_anomaly

COUNT = 1_000_000
PEERS = {"exoplanet-core": "exoplanet_core.jax.ops", "jaxoplanet": "jaxoplanet.core.kepler"}


def series(x: jax.Array, n: int) -> jax.Array:
    """1/n! - x/(n+2)! + x^2/(n+4)! - ..."""
    total = 0.0
    for k in reversed(range(0, 10, 2)):
        first = 1 / math.factorial(n + 2 * k) - x * (1 / math.factorial(n + 2 * k + 2))
        total = first + x * x * total
    return total


def same_method(M: jax.Array, e: jax.Array) -> jax.Array:
    """examples/kepler/kepler.cc in JAX, without its checks of the arguments.

    It gives cos + i sin, as XLA takes three times as long to compute two results.
    """
    phase = M - 2 * np.pi * jnp.rint(M * (0.5 / np.pi))
    m, scale = abs(phase), np.pi / (np.pi**2 - 6)
    alpha = 3 * np.pi * scale + (np.pi - m) * (1.6 * scale / (1 + e))
    d = 3 * (1 - e) + alpha * e
    q, r = 2 * (1 - e) * alpha * d - m * m, 3 * m * alpha * d * (d - (1 - e)) + m**3
    w = jnp.exp(jnp.log((r + jnp.sqrt(q**3 + r * r)).astype("f4")) * (2 / 3)).astype("f8")
    total = w * (w + q) + q * q
    guess = (2 * r * w + m * total) / (d * total)
    h = guess / 2
    h_less_sin, one_less_cos = h**3 * series(h * h, 3), h * h * series(h * h, 2)
    s, c = h - h_less_sin, 1 - one_less_cos
    inverse_slope = 1 / ((1 - e) + 2 * e * s * s)
    u = -((1 - e) * guess - m + 2 * e * (h_less_sin + s * one_less_cos)) * inverse_slope
    a2, a3 = e * s * c * inverse_slope, e * (1 / 6 - s * s * (1 / 3)) * inverse_slope
    b3, b4 = 2 * a2 * a2 - a3, a2 * (5 * (a3 - a2 * a2) + 1 / 12)
    step = u + u * u * (b3 * u - a2 + b4 * u * u)
    tangent = step * (0.5 + step * step * (1 / 24))
    y, x = jnp.copysign(jnp.sqrt((1 + e) / (1 - e)), phase) * (s + tangent * c), c - tangent * s
    inverse = 1 / (x * x + y * y)
    return jax.lax.complex((x - y) * (x + y) * inverse, 2 * x * y * inverse)


def speed(random: np.random.Generator, case: str) -> None:
    """All give the sine and cosine of the true anomaly."""
    M, e = jax.device_put((random.uniform(0, 2 * np.pi, COUNT), random.uniform(0, 1, COUNT)))
    ours, peers = jax.jit(true_anomaly), {}
    for name, path in PEERS.items():
        if module := harness.optional(path):
            theirs = jax.jit(module.kepler)
            # Loose, as a peer rounds the sine to 0 within 1e-5 of apocentre.
            np.testing.assert_allclose(ours(M, e), theirs(M, e), atol=1e-4)
            peers[name] = lambda theirs=theirs: theirs(M, e)
        else:
            harness.missing(case, name)
    if peers:
        harness.compare(case, lambda: ours(M, e), peers, faster=4, per=COUNT)
    in_jax = jax.jit(same_method)
    sine, cosine = ours(M, e)
    np.testing.assert_allclose(cosine + 1j * sine, in_jax(M, e), atol=1e-9)
    peers = {"the same method in JAX": lambda: in_jax(M, e)}
    harness.compare(case, lambda: ours(M, e), peers, per=COUNT)


def accuracy(random: np.random.Generator) -> None:
    tiny = 10 ** random.uniform(-16, 0, COUNT)
    anywhere = random.uniform(0, 2 * np.pi, COUNT)
    M = np.choose(np.arange(COUNT) % 4, [anywhere, tiny, np.pi - tiny, np.pi + tiny])
    e = 1 - 10 ** random.uniform(-6, 0, COUNT)
    E = np.asarray(eccentric_anomaly(M, e), np.longdouble)
    residual = np.abs(E - e * np.sin(E) - M).max()
    harness.figure("Kepler, largest residual, e up to 0.999999", residual, at_most=4e-15)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    if "--one-core" in sys.argv:
        speed(np.random.default_rng(0), "Kepler, 1M float64, a value, one core")
    else:
        speed(np.random.default_rng(0), "Kepler, 1M float64, a value")
        accuracy(np.random.default_rng(1))
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        subprocess.run([sys.executable, __file__, "--one-core"], check=True)
