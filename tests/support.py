"""What several test files need: child processes, advice in errors, the manual and outside data."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import pytest
import simulator

import jaxsplice as js
from jaxsplice._jax import mlir

ROOT = Path(__file__).parents[1]
# A failure inside a program is the first on its first run, and may be the second on later ones.
FAILURE = (jax.errors.JaxRuntimeError, ValueError)
# JAX's own even under --js-jit, for the tests of how the two differ.
plain_jit = vars(jax)["jit"]
# The size of a matrix whose product XLA on the CPU gives to another thread. On a simulated GPU such
# a product would only be slow.
HEAVY = 4 if simulator.ACTIVE else 200
PRELUDE = f"import jax, jax.numpy as jnp, numpy as np\nimport jaxsplice as js; HEAVY = {HEAVY}\n"


def run_python(code, *, env=None, timeout=120, prelude=PRELUDE):
    """Runs `code` in a new interpreter, which must exit cleanly, and returns what it printed."""
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    env = {"PYTHONPATH": path.rstrip(os.pathsep), **(env or {})}
    if "XLA_FLAGS" in env:  # A simulated GPU needs those that are there.
        env["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {env['XLA_FLAGS']}".strip()
    done = subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(code)],
        env={**os.environ, **env},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def fails(op, *args, match):
    with pytest.raises(FAILURE, match=match):
        jax.block_until_ready(op(*args))


def advice(pattern, mistake, kind=js.Error):
    """The last group of `pattern` in the message that `mistake` raises."""
    with pytest.raises(kind, match=pattern) as caught:
        jax.block_until_ready(mistake())
    match = re.search(pattern, str(caught.value))
    return match[match.lastindex or 0]


def code_of(page):
    """The page's Python blocks, at their own line numbers."""
    text = page.read_text(encoding="utf-8")
    lines = [""] * text.count("\n")
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        start = text.count("\n", 0, block.start(1))
        lines[start : start + block[1].count("\n")] = block[1].splitlines()
    return "\n".join(lines)


def shared_data(name):
    """The path of outside data, which is never committed. Skips the test where it is absent."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the outside data {name} is not beside this checkout")
    return path


def require(present, what):
    """Skips the test for want of an optional tool, except in CI, which must have them all."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is not installed")


class _PytreeTypes:
    def __contains__(self, kind):
        return jax.tree_util.is_tree_node(kind)


def import_nnx():
    """Flax's NNX. Skips the test while Flax wants a private name that we cannot stand in for."""
    # Flax 0.12.12 imports this table, which JAX 0.12 dropped, and only asks what is in it.
    vars(jax._src.tree_util).setdefault("_registry", _PytreeTypes())
    try:
        from flax import nnx
    except ImportError as error:
        require(error.name != "flax", "Flax")
        if not (error.name or "").startswith("jax._src"):
            raise
        pytest.skip(f"Flax cannot be imported with JAX {jax.__version__}: {error}")
    return nnx


def lower_for(monkeypatch, platform):
    """Has jaxsplice lower every program as if it were for `platform`."""
    start = mlir.Context.__init__
    monkeypatch.setattr(mlir.Context, "__init__", lambda self, own, _: start(self, own, platform))
