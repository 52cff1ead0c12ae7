"""Installs jaxsplice as its users do, outside the checkout, on the oldest and the newest JAX."""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

SAVE = """
import sys, jaxsplice as js
lib = js.native("template <class T> void cube(T x, T& y) { y = x * x * x; }", "cube(x: T) -> T")
js.save(lib, sys.argv[1])
"""
LOAD = """
import sys, jax, jax.numpy as jnp, jaxsplice as js
assert jax.jit(js.load(sys.argv[1]).cube)(jnp.arange(4.0)).tolist() == [0, 1, 8, 27]
"""
SMOOTH = """
import math, jax, smooth
value, slope = jax.value_and_grad(smooth.softplus)(0.0)
assert abs(value - math.log(2)) < 1e-6 and slope == 0.5
"""
# The wheel must carry the embedding table, built.
INSTALLED = """
import pathlib, sys, numpy as np, jaxsplice as js
package = pathlib.Path(js.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists(), package
table = js.embedding.Table(2, key_dtype="int32")
table.insert(np.int32([7]), np.float32([[1, 2]]))
assert table.lookup(np.int32([7])).tolist() == [[1, 2]]
"""


def run(*command, **options):
    subprocess.run(command, check=True, timeout=900, stdin=subprocess.DEVNULL, **options)


class Environment:
    """A new virtual environment, whose programs run in their own folder with their own cache."""

    def __init__(self, uv, python, folder):
        self.uv, self.folder, self.python = uv, folder, folder / "venv" / "bin" / "python"
        run(uv, "venv", "--quiet", "--python", python, folder / "venv")

    def install(self, *requirements):
        run(self.uv, "pip", "install", "--quiet", "--python", self.python, *requirements)

    def run(self, *arguments, cwd=None, **variables):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        env = {**inherited, "JAXSPLICE_CACHE_DIR": str(self.folder / "cache"), **variables}
        run(self.python, *arguments, cwd=cwd or self.folder, env=env)

    def run_without_compiler(self, *arguments):
        self.run(*arguments, PATH="", CXX="", JAXSPLICE_CACHE_DIR=str(self.folder / "empty"))

    def run_readme(self):
        readme = (ROOT / "README.md").read_text(encoding="utf-8")
        found = re.search(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
        if not found:
            raise SystemExit("README.md has no Python example")
        (self.folder / "readme.py").write_text(found[1], encoding="utf-8")
        self.run("readme.py")


def from_sdist(uv, python, jax, sdist, folder):
    print(f"== a wheel from the sdist, on {python} with {jax}", flush=True)
    run(uv, "build", "--quiet", "--wheel", "--python", python, "--out-dir", folder / "dist", sdist)
    env = Environment(uv, python, folder)
    env.install(jax, *folder.glob("dist/*.whl"))
    env.run_readme()
    env.run_without_compiler("-c", INSTALLED)
    env.run(folder / "venv" / "bin" / "jaxsplice", "doctor")
    return env


def ship_between(old, new):
    print("== saved libraries and the example wheel, across versions with no compiler", flush=True)
    for maker, user in ((old, new), (new, old)):
        maker.run("-c", SAVE, maker.folder / "cube.jsl")
        user.run_without_compiler("-c", LOAD, maker.folder / "cube.jsl")
    project = shutil.copytree(ROOT / "examples" / "wheel", old.folder / "smooth-project")
    old.install("hatchling")
    old.run("-m", "hatchling", "build", "--target", "wheel", cwd=project)
    for env in (old, new):
        env.install("--no-deps", *project.glob("dist/*.whl"))
        env.run_without_compiler("-c", SMOOTH)


def from_git(uv, python, folder):
    print("== pip, from a git URL of the last commit", flush=True)
    env = Environment(uv, python, folder)
    env.install("pip", "jax")  # uv has these at hand.
    env.run("-m", "pip", "install", "--quiet", f"git+{ROOT.as_uri()}")
    env.run_readme()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uv", required=True, help="the uv program")
    parser.add_argument("--old", required=True, help="Python 3.11")
    parser.add_argument("--new", required=True, help="Python 3.12 or later")
    options = parser.parse_args()
    uv = options.uv
    with tempfile.TemporaryDirectory() as name:
        work = Path(name).resolve()
        run(uv, "build", "--quiet", "--sdist", "--python", options.old, "--out-dir", work, ROOT)
        (sdist,) = work.glob("*.tar.gz")
        old = from_sdist(uv, options.old, "jax==0.10.2", sdist, work / "old")
        new = from_sdist(uv, options.new, "jax", sdist, work / "new")
        ship_between(old, new)
        from_git(uv, options.new, work / "git")
    print("Every installation works.")


if __name__ == "__main__":
    main()
