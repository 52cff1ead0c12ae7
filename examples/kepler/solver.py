"""Kepler's equation as two JAX operations, with their derivatives.

Both take the mean anomaly `M`, in radians, and the eccentricity `e`. Outside 0 <= e < 1 they
give NaN.
"""

from pathlib import Path

import jax.numpy as jnp

import jaxsplice as js

lib = js.native(
    Path(__file__).with_name("kepler.cc"),
    "eccentric_anomaly(M: T, e: T) -> T",  # E, where M = E - e sin E
    "true_anomaly(M: T, e: T) -> (T, T)",  # sin f and cos f
    flags=["-ffp-contract=fast"],  # Before version 14, GCC otherwise fuses no multiply-add.
)
eccentric_anomaly = lib.eccentric_anomaly
true_anomaly = lib.true_anomaly


# The rules differentiate the equation, not the solver, so they need only its answer.
@eccentric_anomaly.defjvp
def _(primals, tangents):
    (M, e), (dM, de) = primals, tangents
    E = eccentric_anomaly(M, e)
    slope = (1 - e) + 2 * e * jnp.sin(E / 2) ** 2  # 1 - e cos E, which cancels as e nears 1
    return E, (dM + jnp.sin(E) * de) / slope


@true_anomaly.defjvp
def _(primals, tangents):
    (M, e), (dM, de) = primals, tangents
    sin_f, cos_f = true_anomaly(M, e)
    nearness, squash = 1 + e * cos_f, (1 - e) * (1 + e)
    df = (nearness**2 / jnp.sqrt(squash) * dM + (1 + nearness) * sin_f * de) / squash
    return (sin_f, cos_f), (cos_f * df, -sin_f * df)
