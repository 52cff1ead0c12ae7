"""Runs device code on the CPU emulator."""

import os
import re
import subprocess
import sys

import pytest
from cuda_support import HERE, require_nvcc
from support import ROOT

from jaxsplice._build.compile.headers import INCLUDE

EMULATOR = HERE / "emulator"


def run(*command, **environment):
    env = {**os.environ, **environment}
    return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=280)


def test_the_gpu_suites_pass_on_an_emulated_gpu():
    require_nvcc()  # The test double is compiled against the real cuda.h.
    path = os.pathsep.join(filter(None, [str(EMULATOR), os.environ.get("PYTHONPATH")]))
    arguments = [
        "-q",
        "-p",
        "emulated_gpu",
        "-p",
        "no:cacheprovider",
        HERE / "device",
        HERE / "driver",
    ]
    done = run(sys.executable, "-m", "pytest", *arguments, PYTHONPATH=path, JAX_PLATFORMS="cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d+ passed, 2 skipped", done.stdout)


@pytest.mark.parametrize(
    ("sanitizer", "report"), [("address", "heap-buffer-overflow"), ("thread", "data race")]
)
def test_kernels_are_clean_under_a_sanitizer(sanitizer, report, tmp_path):
    flags = [f"-fsanitize={sanitizer}", "-std=c++17", f"-I{INCLUDE}", f"-I{ROOT / 'examples'}"]
    code, program = tmp_path / "code.o", tmp_path / "program"
    for command in (
        [sys.executable, EMULATOR / "nvcc.py", *flags, EMULATOR / "sanitized.cu", "-o", code],
        ["g++", *flags, code, "-pthread", "-o", program],
    ):
        built = run(*command)
        assert built.returncode == 0, built.stderr

    # Older sanitizers cannot start under the address randomisation of newer kernels.
    fixed = ["setarch", "-R"] if run("sh", "-c", "setarch -R true").returncode == 0 else []
    options = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1"}
    clean = run(*fixed, program, **options)
    assert (clean.returncode, clean.stdout) == (0, "all agree\n"), clean.stdout + clean.stderr
    assert report in run(*fixed, program, "faulty", **options).stderr
