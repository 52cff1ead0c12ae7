"""Finds compilers and runs them. Finding one starts no process, so a warm load starts none."""

import enum
import functools
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from jaxsplice._errors import BuildError

# What compilers and linkers read from the environment.
_ENVIRONMENT = (
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
    "COMPILER_PATH",
    "GCC_EXEC_PREFIX",
    "LD_RUN_PATH",
)


class Language(enum.Enum):
    """A language, by the environment variable that picks its compiler."""

    CXX = "CXX"
    C = "CC"
    FORTRAN = "FC"


_CANDIDATES = {
    Language.CXX: ("c++", "g++", "clang++"),
    Language.FORTRAN: ("gfortran",),
}
_MISSING = {
    Language.CXX: (
        "no C++ compiler was found. Install one:\n"
        "  Debian, Ubuntu:  sudo apt install g++\n"
        "  Fedora, RHEL:    sudo dnf install gcc-c++\n"
        "  conda:           conda install -c conda-forge cxx-compiler\n"
        "and set CXX if it is not on PATH"
    ),
    Language.FORTRAN: (
        "no Fortran compiler was found. Install one:\n"
        "  Debian, Ubuntu:  sudo apt install gfortran\n"
        "  Fedora, RHEL:    sudo dnf install gcc-gfortran\n"
        "  conda:           conda install -c conda-forge fortran-compiler\n"
        "and set FC if it is not on PATH"
    ),
}


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]  # The program's full path, then any arguments that come with it.

    @property
    def name(self) -> str:
        return os.path.basename(self.command[0])

    @property
    def identity(self) -> list[object]:
        """Changes when the compiler does, also behind a launcher such as ccache."""
        found = [shutil.which(word) for word in self.command if not word.startswith("-")]
        programs = [os.path.realpath(path) for path in found if path]
        stamps = [(path, os.stat(path).st_size, os.stat(path).st_mtime_ns) for path in programs]
        return [self.command, stamps, [os.environ.get(name) for name in _ENVIRONMENT]]

    def run(self, arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
        return run([*self.command, *arguments])

    def ask(self, option: str) -> str:
        """What the compiler prints for an option such as --version, or nothing if it fails."""
        done = self.run([option])
        return done.stdout.strip() if done.returncode == 0 else ""


def find_compiler(language: Language = Language.CXX) -> Compiler:
    chosen = os.environ.get(language.value, "").strip()
    if chosen:
        try:
            words = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        except ValueError:
            words = [chosen]
        if path := shutil.which(words[0]):
            return Compiler((os.path.abspath(path), *words[1:]))
        advice = _MISSING.get(language, _MISSING[Language.CXX])
        raise BuildError(f"{language.value} is {chosen!r}, which is not a program, so {advice}")
    if language is Language.C:
        return Compiler((*find_compiler().command, "-x", "c"))
    for name in _CANDIDATES[language]:
        if path := shutil.which(name):
            return Compiler((os.path.abspath(path),))
    raise BuildError(_MISSING[language])


def run(command: Sequence[str], **environment: str) -> subprocess.CompletedProcess[str]:
    """Runs a tool with no shell. Its messages are in English, as they are read for known faults."""
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "LC_ALL": "C", **environment},
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from None


@dataclass(frozen=True)
class Cpu:
    machine: str
    model: str
    features: frozenset[str]

    @property
    def native_flags(self) -> tuple[str, ...]:
        return ("-march=native",) if self.machine == "x86_64" else ("-mcpu=native",)

    @property
    def identity(self) -> list[object]:
        return [self.machine, self.model, sorted(self.features)]


@functools.cache
def this_cpu() -> Cpu:
    fields = {}
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
            for line in lines:
                if not line.strip():
                    break
                name, _, value = line.partition(":")
                fields[name.strip()] = value.strip()
    except OSError:
        # Nothing tells two machines apart, so they must not share native code.
        fields["model name"] = platform.node()
    model = [fields.get(name) for name in ("model name", "model", "CPU implementer", "CPU part")]
    features = fields.get("flags") or fields.get("Features", "")
    return Cpu(platform.machine(), " ".join(filter(None, model)), frozenset(features.split()))
