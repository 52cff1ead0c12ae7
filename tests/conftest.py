import os

import hypothesis
import jax
import pytest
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


def pytest_configure(config):
    os.environ.setdefault("JAXSPLICE_CACHE_DIR", str(config.rootpath / "build" / "test-cache"))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("several_devices") and jax.device_count() == 1:
        pytest.skip("it needs several devices")
