"""A type checker sees through jaxsplice's decorators."""

import re
import subprocess
import sys

from support import ROOT

PROGRAM = """
from typing import assert_type

import jax
import numpy as np

import jaxsplice as js

@js.jit
def step(x: jax.Array, *, times: int = 1) -> tuple[jax.Array, str]:
    return assert_type(js.tap(print, x, through=x), jax.Array), ""

@js.jit(static_argnames="name")
def named(name: str) -> int:
    return 1

class Model:
    @js.jit
    def apply(self, x: float) -> float:
        return x

class Plain:
    def __init__(self, start: float) -> None: ...
    @js.method("(x: f32)")
    def add(self, x: float) -> None: ...

Total = js.resource(Plain)
op = js.host("(x: f32) -> f32")(np.sin)

@op.defjvp
def jvp(primals: tuple[float], tangents: tuple[float]) -> str: return ""
@op.defjvp(batched=True)
def batched(primals: tuple[float], tangents: tuple[float]) -> bytes: return b""
@op.deftranspose(wrt="x")
def transpose(g: float, x: object) -> float: return g
@op.def_vmap
def mapped(size: int) -> list[int]: return []
@op.defreference
def reference(x: float) -> complex: return x

x = jax.numpy.ones(1)
assert_type(step(x, times=2), tuple[jax.Array, str])
assert_type(named("a"), int)
assert_type(Model().apply(1.0), float)
assert_type(Total(1.0), Plain)
assert_type(jvp((1.0,), (1.0,)), str)
assert_type(batched((1.0,), (1.0,)), bytes)
assert_type(transpose(1.0, None), float)
assert_type(mapped(1), list[int])
assert_type(reference(1.0), complex)
step.lower(x)
step(x, times="2")  # wrong
named(1)  # wrong
Model().apply("1")  # wrong
Total("1")  # wrong
Total(1.0).add("1")  # wrong
reference("1")  # wrong
"""


def test_mypy_finds_exactly_the_mistakes_of_a_users_program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    cache = ROOT / "build" / "mypy-cache"
    command = [sys.executable, "-m", "mypy", "--cache-dir", cache, "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    found = [int(line) for line in re.findall(r"^program.py:(\d+): error", done.stdout, re.M)]
    wrong = [n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")]
    assert found == wrong, done.stdout + done.stderr
