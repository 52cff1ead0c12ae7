"""Finds nvcc and its libraries, and chooses the GPUs to build for."""

import ctypes
import functools
import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxsplice._build.cache.store import Read, cached
from jaxsplice._build.compile.search import system_folders
from jaxsplice._build.compile.toolchain import Compiler, find_compiler
from jaxsplice._errors import BuildError
from jaxsplice._os import system

# The oldest that CUDA 13 compiles for. The driver translates its PTX for any later GPU.
_OLDEST = "75"
_SAVED = (_OLDEST, "80", "90")
_CAPABILITY = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_CHOOSES_GPUS = re.compile(r"(-arch|-gencode|--gpu-architecture|--generate-code)(=.*)?")
_MISSING = (
    f"nvcc was not found in $CUDA_HOME/bin, on PATH, among pip's packages or in {system.CUDA_HOME}."
    ' Install the CUDA toolkit and set CUDA_HOME, or run: pip install "cuda-toolkit[nvcc,cccl]"'
)


class NvccMissing(BuildError):
    """Device code is needed, and there is no nvcc to build it."""


@dataclass(frozen=True)
class Nvcc(Compiler):
    """NVIDIA's compiler, with the host's compiler that it drives."""

    @property
    def identity(self) -> list[object]:
        settings = sorted(item for item in os.environ.items() if item[0].startswith("NVCC_"))
        return [super().identity, settings, find_compiler().identity]

    def header_folders(self, flags: Sequence[str]) -> list[str]:
        printed = self._dry_run()
        toolkit = re.findall(r'"(?:-I|-isystem" ")([^"]+)"', printed)
        host = os.environ.get("NVCC_CCBIN", "")
        compiler = Compiler((host,)) if shutil.which(host) else find_compiler()
        return [*toolkit, *compiler.header_folders(flags)]

    def _dry_run(self) -> str:
        """The commands that it would run. They name its folders, even behind a wrapper script."""
        return self.run(["--dryrun", "-c", "-x", "cu", os.devnull]).stdout

    def runtime(self) -> Path:
        """The toolkit's static CUDA runtime, with which a library loads even with no driver."""

        def make(output: Path) -> Read:
            printed = self._dry_run()
            named = map(Path, re.findall(r"^#\$ TOP=(.*)", printed, re.MULTILINE))
            folders = [top / lib for top in named for lib in ("lib64", "lib")]
            folders += map(Path, re.findall(r'"-L([^"]+)"', printed))
            for folder in [*folders, *system_folders(find_compiler())]:
                if (path := folder / "libcudart_static.a").is_file():
                    output.write_text(json.dumps(str(path.resolve())))
                    return Read([str(path)])
            raise BuildError(
                f"the toolkit of {self.command[0]} has no libcudart_static.a. Install its CUDA"
                f" runtime, as with: pip install nvidia-cuda-runtime\n{printed[-500:]}"
            )

        product = cached(["cudart", self.identity], ".json", "searching for the CUDA runtime", make)
        return Path(json.loads(product.path.read_bytes()))


def nvcc_path() -> str | None:
    homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    folders = [os.path.join(home, "bin") for home in homes] + os.get_exec_path()
    for packages in sys.path:
        folders += map(str, sorted(Path(packages, "nvidia").glob("*/bin"), reverse=True))
    found = shutil.which("nvcc", path=os.pathsep.join([*folders, str(system.CUDA_HOME / "bin")]))
    return found and os.path.abspath(found)


def find_nvcc(title: str) -> Nvcc:
    path = nvcc_path()
    if path is None:
        raise NvccMissing(f"{title}: building for the GPU needs nvcc, but {_MISSING}")
    if "NVCC_CCBIN" in os.environ:
        return Nvcc((path,))
    # nvcc takes one program, so a launcher such as ccache is left out.
    programs = [shutil.which(word) for word in find_compiler().command if word[0] != "-"]
    return Nvcc((path, "-ccbin", [*filter(None, programs)][-1]))


def architecture_flags(flags: Sequence[str], *, saving: bool) -> list[str]:
    """Machine code and PTX for the stated GPUs, or else for those that are present."""
    if any(map(_CHOOSES_GPUS.fullmatch, flags)):
        return []
    usual = _SAVED if saving else ()
    chosen = _stated() or sorted({*present(), *usual} or {_OLDEST}, key=int)
    return [f"-gencode=arch=compute_{each},code=[sm_{each},compute_{each}]" for each in chosen]


def _stated() -> list[str]:
    text = os.environ.get("JAXSPLICE_CUDA_ARCHS", "")
    words = [word.removeprefix("sm_").replace(".", "") for word in re.findall(r"[^\s,;]+", text)]
    if not all(re.fullmatch(r"\d{2,3}[af]?", word) for word in words):
        raise BuildError(f"JAXSPLICE_CUDA_ARCHS is {text!r}, but must be a list such as '80,90'")
    return list(dict.fromkeys(words))


@functools.cache
def present() -> tuple[str, ...]:
    """The compute capability of each GPU, such as "90"."""
    try:
        driver = ctypes.CDLL(system.CUDA_DRIVER)
    except OSError:
        return ()
    count, device, digit = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    found = []
    for ordinal in range(count.value):
        digits = []
        for attribute in _CAPABILITY:
            failed = driver.cuDeviceGet(ctypes.byref(device), ordinal)
            if failed or driver.cuDeviceGetAttribute(ctypes.byref(digit), attribute, device):
                return ()
            digits.append(str(digit.value))
        found.append("".join(digits))
    return tuple(found)
