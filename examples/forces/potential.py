"""A molecular energy as the sum of two native ops, with native first and second derivatives.

Each term has five kernels. JAX's transformations pick among them through the rules below:

    energy      E
    gradient    E and dE/dx, which is minus the forces
    gradients   E, dE/dx and dE/dp, where p is the term's parameters
    hvp         the change in dE/dx for each of k changes in x
    mixed       the change in dE/dx and dE/dp for each of k changes in x and p
"""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

import jaxsplice as js


def _term(name: str, p: str, topology: str) -> js.Op:
    """Builds one term's kernels and returns its energy. `p` is the shape of its parameters."""
    inputs = f"x: T[n, 3], p: T[{p}], {topology}"
    lib = js.native(
        Path(__file__).with_name(f"{name}s.cc"),
        f"{name}_energy({inputs}) -> T",
        f"{name}_gradient({inputs}) -> (T, T[n, 3])",
        f"{name}_gradients({inputs}) -> (T, T[n, 3], T[{p}])",
        f"{name}_hvp({inputs}, dx: T[k, n, 3]) -> T[k, n, 3]",
        f"{name}_mixed({inputs}, dx: T[k, n, 3], dp: T[k, {p}]) -> (T[k, n, 3], T[k, {p}])",
        cuda=Path(__file__).with_name(f"{name}s.cu"),  # used only on a GPU, and needs nvcc
        flags=["-ffp-contract=fast"],  # Before version 14, GCC otherwise fuses no multiply-add.
    )
    kernels = ("energy", "gradient", "gradients", "hvp", "mixed")
    energy, gradient, gradients, hvp, mixed = (getattr(lib, f"{name}_{k}") for k in kernels)

    # Symbolic zeros tell a rule that the parameters are fixed, so it can call the cheaper kernel.
    def energy_jvp(primals, tangents):
        dx, dp, _ = tangents
        if isinstance(dp, SymbolicZero):
            value, by_x = gradient(*primals)
            return value, _dot(by_x, dx)
        value, by_x, by_p = gradients(*primals)
        return value, _dot(by_x, dx) + _dot(by_p, dp)

    # These two are batched: their tangents lead with an axis of all the directions.
    def gradient_jvp(primals, tangents):
        dx, dp, _ = tangents
        if isinstance(dp, SymbolicZero):
            value, by_x = gradient(*primals)
            return (value, by_x), (_dot(by_x, dx), hvp(*primals, dx))
        results, changes = gradients_jvp(primals, tangents)
        return results[:2], changes[:2]

    def gradients_jvp(primals, tangents):
        dx, dp = (_dense(tangent) for tangent in tangents[:2])
        value, by_x, by_p = gradients(*primals)
        return (value, by_x, by_p), (_dot(by_x, dx) + _dot(by_p, dp), *mixed(*primals, dx, dp))

    energy.defjvp(energy_jvp, symbolic_zeros=True)
    gradient.defjvp(gradient_jvp, batched=True, symbolic_zeros=True)
    gradients.defjvp(gradients_jvp, batched=True, symbolic_zeros=True)

    # A Hessian is symmetric, so each product is its own transpose. That gives reverse mode.
    hvp.deftranspose(lambda ct, x, p, topology, _: hvp(x, p, topology, ct), wrt="dx")
    mixed.deftranspose(lambda ct, x, p, topology, *_: mixed(x, p, topology, *ct), wrt=("dx", "dp"))
    return energy


def _dense(tangent):
    return jnp.zeros(tangent.shape, tangent.dtype) if isinstance(tangent, SymbolicZero) else tangent


def _dot(gradient, tangent):
    return jnp.sum(gradient * _dense(tangent), axis=(-2, -1))


bond_energy = _term("bond", "m, 2", "ends: i32[m, 2]")
pair_energy = _term("pair", "n, 3", "molecule: i32[n]")


class Parameters(NamedTuple):
    """In nm, kJ/mol and the proton's charge."""

    bonds: jax.Array  # a row for each bond: its length and stiffness
    atoms: jax.Array  # a row for each atom: its charge, sigma and the square root of its epsilon


class Topology(NamedTuple):
    ends: jax.Array  # a row for each bond: its two atoms
    molecule: jax.Array  # a label for each atom; atoms with equal labels have no pair energy


def energy(x, parameters: Parameters, topology: Topology):
    """Harmonic bonds, plus Lennard-Jones and Coulomb between molecules, with no cutoff."""
    bonds = bond_energy(x, parameters.bonds, topology.ends)
    return bonds + pair_energy(x, parameters.atoms, topology.molecule)


def forces(x, parameters: Parameters, topology: Topology):
    return -jax.grad(energy)(x, parameters, topology)
