"""What users wrote or stored with a release still works. `store.py` made the fixtures."""

import json
import platform
from pathlib import Path

import pytest
from promises import store
from support import run_python

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/api.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)

RUN_PROGRAMS = """
def program(name):
    return jax.export.deserialize(bytearray((release / f"{name}.exported").read_bytes()))

def run_programs(prepare=lambda program: program):
    mixed, gradient, sharded = (prepare(program(name)) for name in ["mixed", "gradient", "sharded"])
    a, x = np.arange(6, dtype="f").reshape(2, 3), np.arange(12, dtype="f").reshape(4, 3)
    np.testing.assert_array_equal(mixed.call(a, x), (3 * x @ a.T)[:, ::-1] / 2 + 3)
    assert jax.value_and_grad(gradient.call)(2.0) == (10, 5)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    assert sharded.call(jax.device_put(jnp.arange(4), rows)).tolist() == [0, 3, 6, 9]
"""


def run(release, code, **env):
    start = f"import pathlib, pytest\nrelease = pathlib.Path({str(release)!r})\n{RUN_PROGRAMS}"
    return run_python(start + code, env={"JAX_NUM_CPU_DEVICES": "2", **env})


@each_release
def test_every_public_name_keeps_its_parameters(release):
    today = store.public_names()
    for name, released in json.loads((release / "api.json").read_text()).items():
        assert name in today
        if released is None:
            continue
        positional = [each for each in released if each[1].startswith("POSITIONAL")]
        assert today[name][: len(positional)] == positional, name
        assert all(each in today[name] for each in released), name
        added = [each for each in today[name] if each not in released]
        assert all(default or kind.startswith("VAR") for _, kind, default in added), name


@each_release
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the file holds x86-64 code")
def test_a_saved_library_runs_and_serves_its_exported_programs(release):
    code = """
lib = js.load(release / "kernels.jsl")
total = lib.Total(start=4)
total.add(lib.scale(jnp.arange(3)))
assert total.get() == 13
with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="measure: .*-1 is negative"):
    lib.measure(-1.0, by=1.0, text="").block_until_ready()
run_programs()
with pytest.raises(js.Error, match="cannot be called inside the computation of a scatter"):
    jnp.ones(2).at[0].apply(program("gradient").call)
"""
    run(release, code, CXX="absent")


@each_release
def test_exported_programs_bind_to_a_library_built_today(release):
    code = """
from promises import store

lib = store.build(release)
run_programs(lambda program: js.relink(program, lib))
run_programs(lambda program: jax.export.deserialize(
    js.relink(program, lib).serialize(vjp_order=int(program.has_vjp()))
))
with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="scale: this op is not loaded"):
    program("gradient").call(2.0)
"""
    run(release, code)


RUN_GRADIENT = """
from promises.store_derivatives import FOLDER, build, loss
from twins import assert_close, assert_same_derivatives, like

stored = jax.export.deserialize(bytearray((FOLDER / "gradient.exported").read_bytes()))
twin = loss(lambda a, x: a @ (x * x), lambda a, b: a * a * b)
arguments = like((np.zeros((4, 6), "f"), np.zeros(6, "f")), 0)

def run_gradient(program):
    assert_close(program.call(*arguments), jax.grad(twin, (0, 1))(*arguments), tolerance=1e-5)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the file holds x86-64 code")
def test_saved_derivatives_run_and_serve_their_exported_gradient():
    code = """
lib = js.load(FOLDER / "kernels.jsl")
run_gradient(stored)
assert_same_derivatives(
    loss(lib.form, lib.product), twin, arguments, "f", "r", "rf", "ff", tolerance=1e-5
)
"""
    run_python(RUN_GRADIENT + code, env={"CXX": "absent"})


def test_an_exported_gradient_binds_to_a_library_built_today():
    run_python(RUN_GRADIENT + "run_gradient(js.relink(stored, build()))")


RUN_FORMS = """
from promises.store_forms import FOLDER, arguments, build

def stored():
    return jax.export.deserialize(bytearray((FOLDER / "draw.exported").read_bytes()))

def check(drawn, value=10.5):
    # The first number of numpy.random.Philox(key=1 + (2 << 32)).
    assert (drawn.value, np.asarray(drawn.bits).view("u8")) == (value, 0xc4b23b860fef8502)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the file holds x86-64 code")
def test_saved_forms_run_and_serve_their_exported_program():
    code = """
assert (FOLDER / "kernels.jsl").read_bytes()[12] == 4
lib = js.load(FOLDER / "kernels.jsl")
check(stored().call(*arguments()))
check(lib.draw(*arguments(), jnp.ones(3), 1, at=(1,)), 4)
"""
    run_python(RUN_FORMS + code, env={"CXX": "absent"})


def test_exported_forms_bind_to_a_library_built_today():
    code = """
lib = build()
check(js.relink(stored(), lib).call(*arguments()))
check(lib.draw(*arguments(), at=(2, 1, 2)))
"""
    run_python(RUN_FORMS + code)
