import copyreg
import hashlib
import importlib
import math
import os
import sys
from collections import Counter, defaultdict

import hypothesis
import jax
import pytest
import simulator
from hypothesis.internal.conjecture import providers

jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 4)))

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
# Hypothesis also draws constants from whichever of our modules are loaded, so a seeded test's
# examples would depend on the tests that ran before it.
providers._get_local_constants = lambda: providers._local_constants


def pytest_addoption(parser):
    parser.addoption(
        "--js-jit", action="store_true", help="give js.jit to tests that ask for jax.jit"
    )
    parser.addoption("--gpu", action="store_true", help="fail unless JAX's backend is the GPU")
    parser.addoption(
        "--share", type=int, default=100, help="the percentage to run of the tests outside cuda/"
    )


def substitute_js_jit(root):
    """Only in tests and examples. jaxsplice and other libraries keep JAX's own."""
    import jaxsplice as js

    folders = tuple(str(root / name) for name in ("tests", "examples"))

    class Module(type(jax)):
        @property
        def jit(self):
            is_ours = sys._getframe(1).f_code.co_filename.startswith(folders)
            return js.jit if is_ours else vars(self)["jit"]

    jax.__class__ = Module
    copyreg.pickle(Module, lambda module: (importlib.import_module, (module.__name__,)))


def pytest_configure(config):
    # JAX falls back to the CPU in silence, where nearly everything would pass.
    if config.getoption("--gpu") and jax.default_backend() != "gpu":
        raise pytest.UsageError("--gpu was given, but JAX has no GPU")
    if config.getoption("--js-jit"):
        substitute_js_jit(config.rootpath)
    os.environ.setdefault("JAXSPLICE_CACHE_DIR", str(config.rootpath / "build" / "test-cache"))
    os.environ.setdefault("JAXSPLICE_ENZYME_DIR", str(config.rootpath / "build" / "enzyme"))


def unmet_need(item):
    """Why the test's markers keep it from these devices, if they do."""
    for mark in item.iter_markers("several_devices"):
        if jax.device_count() < (count := mark.args[0] if mark.args else 2):
            return f"it needs {count} devices"
    if (mark := item.get_closest_marker("cpu_only")) and jax.default_backend() != "cpu":
        return mark.args[0]
    if (mark := item.get_closest_marker("not_simulated")) and simulator.ACTIVE:
        return mark.args[0]
    return None


def pytest_collection_modifyitems(config, items):
    if (share := config.getoption("--share")) < 100:
        keep_share(config, items, share)
    # Large files go first, so that the workers end together. Before them goes the one that collects
    # garbage all the time, while the heap is small.
    sizes = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name != "test_lifetime.py", -sizes[item.path]))


def keep_share(config, items, share):
    """Keeps a share of each file's tests, which their names and the number of devices choose."""
    by_file, dropped = defaultdict(list), set()
    for item in items:
        if not item.nodeid.startswith("tests/cuda/") and not unmet_need(item):
            by_file[item.path].append(item)
    for tests in by_file.values():
        tests.sort(key=lambda item: hashlib.sha256(item.nodeid.encode()).digest())
        count = math.ceil(len(tests) * share / 100)
        # Each further device moves on to the next share, so that several runs cover more.
        start = (jax.device_count() - 1) * count % len(tests)
        dropped.update((tests[start:] + tests[:start])[count:])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def pytest_runtest_setup(item):
    if reason := unmet_need(item):
        pytest.skip(reason)


@pytest.fixture(autouse=simulator.ACTIVE)
def no_simulated_faults():
    yield
    if faults := simulator.take_faults():
        pytest.fail("the simulated GPU reports:\n" + "\n".join(faults), pytrace=False)
