import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import FAILURE, PRELUDE, ROOT, run_python

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture(scope="module")
def potential():
    import potential

    return potential


def twin(x, parameters, topology):
    """The energy in plain JAX, from a list of pairs."""
    length, stiffness = parameters.bonds.T
    r = jnp.linalg.norm(x[topology.ends[:, 0]] - x[topology.ends[:, 1]], axis=1)
    bonds = jnp.sum(stiffness * (r - length) ** 2) / 2
    i, j = np.nonzero(np.triu(topology.molecule[:, None] != topology.molecule))
    q, sigma, root = parameters.atoms.T
    r = jnp.linalg.norm(x[i] - x[j], axis=1)
    ratio = (sigma[i] + sigma[j]) / 2 / r
    pairs = 138.93545764438198 * q[i] * q[j] / r + 4 * root[i] * root[j] * (ratio**12 - ratio**6)
    return bonds + pairs.sum()


def system(potential, atoms, dtype=np.float64):
    """Unlike water: bonds share atoms, molecules are scattered, and some parameters are 0."""
    random = np.random.default_rng(atoms)
    grid = np.indices((7, 7, 7)).reshape(3, -1).T[:atoms]
    x = 0.3 * grid + random.uniform(0, 0.1, (atoms, 3))
    per_atom = random.uniform([-1, 0.1, 0], [1, 0.3, 1], (atoms, 3))
    per_atom[::5, 1] = per_atom[::4, 2] = 0
    ends = np.array([(i, random.integers(i)) for i in range(1, atoms)], np.int32).reshape(-1, 2)
    per_bond = random.uniform([0.1, 100], [0.5, 1000], (len(ends), 2))
    molecule = random.integers(-2, atoms, atoms, dtype=np.int32)
    parameters = potential.Parameters(per_bond.astype(dtype), per_atom.astype(dtype))
    return x.astype(dtype), parameters, potential.Topology(ends, molecule)


def directions(tree, count):
    random = np.random.default_rng(count)
    return jax.tree.map(lambda a: random.normal(size=(count, *a.shape)).astype(a.dtype), tree)


def assert_close(ours, expected, tolerance=1e-12):
    def compare(a, b):
        scale = np.abs(b).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=False)

    jax.tree.map(compare, ours, expected)


def every_kernel(energy, x, p):
    """Reaches all five kernels of each term, with more directions than share one pass."""
    dx, dp = directions((x, p), 19)
    in_x, in_both = jax.grad(lambda x: energy(x, p)), jax.grad(energy, (0, 1))
    return (
        energy(x, p),
        jax.vmap(lambda dx: jax.jvp(in_x, (x,), (dx,)))(dx),
        jax.vmap(lambda *d: jax.jvp(in_both, (x, p), d))(dx, dp),
    )


def both(potential, transformed, x, p, topology):
    return [
        jax.jit(partial(transformed, partial(energy, topology=topology)))(x, p)
        for energy in (potential.energy, twin)
    ]


@pytest.mark.parametrize(
    ("atoms", "dtype", "tolerance"),
    [(1, np.float64, 1e-12), (331, np.float64, 1e-12), (67, np.float32, 2e-5)],
)
def test_every_kernel_matches_plain_jax(potential, atoms, dtype, tolerance):
    assert_close(*both(potential, every_kernel, *system(potential, atoms, dtype)), tolerance)


def test_no_atoms(potential):
    x, p, topology = system(potential, 0)
    value, *derivatives = jax.jit(
        partial(every_kernel, partial(potential.energy, topology=topology))
    )(x, p)
    assert value == 0
    assert all(leaf.size == 0 for leaf in jax.tree.leaves(derivatives))


def test_forces_have_both_modes_and_batch(potential):
    def transformed(energy, x, p):
        gradient = jax.grad(energy)
        return (
            jax.jacrev(gradient)(x, p),
            jax.jacfwd(gradient, 1)(x, p),
            jax.grad(lambda x, p: jnp.sum(gradient(x, p) ** 2), (0, 1))(x, p),
            jax.vmap(gradient, (0, None))(jnp.stack([x, 2 * x]), p),
        )

    assert_close(*both(potential, transformed, *system(potential, 5)))


def test_nan_spreads(potential):
    x, p, topology = system(potential, 9)
    x[4, 1] = np.nan
    assert np.isnan(potential.pair_energy(x, p.atoms, topology.molecule))
    assert np.isnan(potential.bond_energy(x, p.bonds, topology.ends))


@pytest.mark.parametrize("atom", [-1, 9])
def test_a_bond_to_no_atom_is_an_error(potential, atom):
    x, p, topology = system(potential, 9)
    topology.ends[3, 1] = atom
    with pytest.raises(FAILURE, match=f"bond 3 names atom {atom}, but there are 9 atoms"):
        potential.bond_energy(x, p.bonds, topology.ends).block_until_ready()


def test_matches_openmm_on_its_water_box(potential):
    import reference
    import water

    x = water.read_pdb(reference.WATER_BOX)
    inputs = x, water.parameters(water.Model(), 895), water.topology(895)
    energy, forces = reference.energy_and_forces(reference.context("Reference"))
    assert energy == pytest.approx(-29644.401249, abs=1e-6)
    assert potential.energy(*inputs) == pytest.approx(energy, rel=1e-10)
    ours = potential.forces(*inputs)
    assert np.all(np.linalg.norm(ours - forces, axis=1) < 1e-10 * np.linalg.norm(forces, axis=1))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot choose the cores")
def test_one_core_gives_the_same_bits_as_all():
    code = """
        import hashlib, potential, water
        inputs = water.lattice(500), water.parameters(water.Model(), 500), water.topology(500)
        results = jax.value_and_grad(potential.energy, (0, 1))(*inputs)
        print([hashlib.md5(np.asarray(leaf)).hexdigest() for leaf in jax.tree.leaves(results)])
    """
    found = f"import os, sys; sys.path.append({str(ROOT / 'examples' / 'forces')!r})\n"
    pinned = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    one_core = run_python(code, prelude=found + pinned + PRELUDE)
    assert one_core == run_python(code, prelude=found + PRELUDE)


def test_total_derivative_through_a_simulation():
    import simulate
    import water

    model, x = water.Model(), water.lattice(8)
    derivatives = jax.jit(simulate.total_derivative, static_argnums=2)(model, x, 10)
    run = jax.jit(partial(simulate.final_forces, x=x, steps=10))
    for name, value in model._asdict().items():
        above, below = (run(model._replace(**{name: value * (1 + h)})) for h in (1e-5, -1e-5))
        assert_close(getattr(derivatives, name), (above - below) / (2e-5 * value), 1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot read this as a PDB file"),
        (
            "HETATM    1  O   HOH A   1       4.125  13.679  13.761  1.00  0.00\n",
            r"residue 1 \(HOH\) has the atoms O, but each must be a water",
        ),
    ],
)
def test_a_file_that_is_not_water(tmp_path, text, message):
    import water

    (tmp_path / "box.pdb").write_text(text)
    with pytest.raises(ValueError, match=message):
        water.read_pdb(tmp_path / "box.pdb")
