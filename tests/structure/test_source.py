"""Rules for the source that the linters cannot state. docs/architecture.md gives the reasons."""

import ast
import graphlib
import re

import pytest
from support import ROOT

PACKAGE, RUNTIME = ROOT / "src" / "jaxsplice", ROOT / "runtime"
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
TREES = {name: ast.parse(path.read_text()) for name, path in MODULES.items()}
FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


def imported(tree):
    """The modules that a file imports anywhere, type-only imports included."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield whole if whole in MODULES or whole == "jaxsplice._runtime" else node.module


def test_no_files_import_each_other_in_a_circle():
    graph = {name: set(imported(tree)) & set(MODULES) for name, tree in TREES.items()}
    # Tables are built on the public names, and the package names them only for type checkers.
    graph["jaxsplice"].remove("jaxsplice.embedding")
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_imports_stand_at_the_top():
    functions = (n for tree in TREES.values() for n in ast.walk(tree) if isinstance(n, FUNCTIONS))
    assert {name for each in functions for name in imported(each)} <= {"filelock"}


@pytest.mark.parametrize(
    ("home", "pattern"),
    [
        ("_jax", r"jax\._src|jaxlib[._]|jax\.interpreters|\._(trace|buf)\b|module_context|\.pval"),
        ("_os", r"/proc/|memfd|sched_getaffinity|lib(m|stdc\+\+|cuda)\.so|-Xlinker|-Wl,--"),
    ],
)
def test_details_of_jax_and_of_the_system_have_one_home(home, pattern):
    users = [path for path in MODULES.values() if re.search(pattern, path.read_text())]
    assert {path.relative_to(PACKAGE).parts[0] for path in users} == {home}


def test_most_annotations_say_something():
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    found = [getattr(node, name, None) for node in nodes for name in ("annotation", "returns")]
    texts = [ast.unparse(each) for each in found if each is not None]
    assert sum(bool(re.search(r"\bAny\b", text)) for text in texts) <= 0.05 * len(texts)


def test_the_runtime_has_layers():
    allowed = {
        "os": set(),
        "core": {"os"},
        "cpu": {"os", "core"},
        "python": {"os", "core"},
        "cuda": {"os", "core", "cpu", "python"},
    }
    graph = {}
    for path in [*RUNTIME.glob("*/*.h"), *RUNTIME.glob("*/*.cc")]:
        layer, text = path.parent.name, path.read_text()
        included = re.findall(r'#include "((?!jaxsplice/|xla/).*)"', text)
        graph[f"{layer}/{path.name}"] = included
        assert {each.partition("/")[0] for each in included} <= {layer, *allowed[layer]}, path
        assert layer in ("python", "cuda") or not re.search("Python.h|nanobind", text), path
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)
