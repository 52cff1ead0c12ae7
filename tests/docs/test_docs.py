"""The code in the manual and in the docstrings runs."""

import doctest
import importlib
import inspect
import pkgutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, code_of, run_python

import jaxsplice as js
from jaxsplice import embedding, orbax

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES.remove(ROOT / "docs" / "torch.md")  # tests/pytorch runs what needs PyTorch.


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p).strip()], ids=lambda p: p.name)
def test_page(page, tmp_path):
    run_python(
        f"import os; os.chdir({str(tmp_path)!r})\n"
        f"exec(compile({code_of(page)!r}, {page.name!r}, 'exec'))",
        prelude="",
        timeout=240,
    )


def modules_in(package):
    for each in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if not each.name.endswith(("__main__", "_runtime", ".torch")):
            yield (module := importlib.import_module(each.name))
            yield from modules_in(module) if each.ispkg else ()


def examples():
    found = {}
    for module in modules_in(js):
        tests = doctest.DocTestFinder().find(module)
        found |= {test.docstring: test for test in tests if test.examples}
    # These classes give the package as their module, which hides them from the search above.
    for cls in (js.Op, js.Error, js.SignatureError, js.BuildError, orbax.Save, orbax.Restore):
        tests = doctest.DocTestFinder().find(cls, module=False)
        found |= {test.docstring: test for test in tests if test.examples}
    return list(found.values())


@pytest.mark.parametrize(
    "example", examples(), ids=lambda test: test.name.removeprefix("jaxsplice.")
)
def test_docstring(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.globs = {"jax": jax, "jnp": jnp, "np": np, "js": js, "embedding": embedding}
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed == 0


@pytest.mark.parametrize("module", [js, embedding, orbax])
def test_every_public_name_is_listed_and_has_an_example(module):
    public = {name for name in dir(module) if not name.startswith("_")}
    assert public - {"embedding", "orbax", "torch"} == set(module.__all__)
    for name in module.__all__:
        assert ">>>" in inspect.getdoc(getattr(module, name)), name
