"""Opens a library file and reads its entry points. Nothing is ever unloaded."""

import contextlib
import ctypes
import filecmp
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxsplice._build import elf, glue
from jaxsplice._build.declarations import Declarations
from jaxsplice._build.toolchain import find_compiler
from jaxsplice._errors import BuildError
from jaxsplice._signature import Variant

_VERSION_CLASH = re.compile(r"(/[^:]*libstdc\+\+[^:]*): version `([^']+)' not found")


@dataclass(frozen=True)
class Binary:
    """A loaded library."""

    key: str  # Names the code in any process.
    declared: Declarations
    handle: ctypes.CDLL

    def address(self, symbol: str) -> int:
        return ctypes.addressof(self._byte(symbol))

    def addresses(self, kernel: int) -> dict[Variant, int]:
        variants = self.declared.kernels[kernel].variants()
        return {each: self.address(glue.kernel_symbol(kernel, each)) for each in variants}

    def is_const(self, kernel: int) -> bool:
        variants = self.declared.kernels[kernel].variants()
        return all(self._byte(glue.kernel_symbol(kernel, each) + "_const") for each in variants)

    def lifetime(self, index: int) -> tuple[int, int] | tuple[None, None]:
        """A class's constructor and destructor, if its statics can construct it."""
        symbol = f"js_class_{index}"
        if not self._byte(f"{symbol}_constructible"):
            return None, None
        return self.address(f"{symbol}_construct"), self.address(f"{symbol}_destroy")

    def type_info(self, index: int) -> int | None:
        """The address of a class's std::type_info, unless it was built without RTTI."""
        return ctypes.CFUNCTYPE(ctypes.c_void_p)(self.address(f"js_class_{index}_type"))()

    def _byte(self, symbol: str) -> ctypes.c_uint8:
        try:
            return ctypes.c_uint8.in_dll(self.handle, symbol)
        except ValueError:
            raise BuildError(f"{self.declared.title}: the library has no {symbol}") from None


# The runtime finds kernels by key, so a key must stand for one copy of the code and its globals.
opened: dict[str, Binary] = {}


def open_library(path: Path, key: str, declared: Declarations, shared: Sequence[str]) -> Binary:
    """`shared` has paths to try for the libraries that it needs, if the loader finds them not."""
    if key not in opened:
        with _floating_point_kept():
            handle = _open(str(path), shared, declared.title)
        opened.setdefault(key, Binary(key, declared, handle))
    return opened[key]


def open_bytes(code: bytes, key: str, declared: Declarations, shared: Sequence[str]) -> Binary:
    """Loads from memory, so that the file may be replaced later and no folder need be writable."""
    if key in opened:
        return opened[key]
    # It stays open: dlopen would take a later library with the same number for this one.
    descriptor = os.memfd_create(f"jaxsplice-{key}")
    try:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(code)
        return open_library(Path(f"/proc/self/fd/{descriptor}"), key, declared, shared)
    except BaseException:
        os.close(descriptor)
        raise


_linked: dict[str, tuple[str, int]] = {}


def warn_if_stale(shared: Sequence[str]) -> None:
    """The system keeps the first shared library of each name until the process ends."""
    for path in shared:
        with contextlib.suppress(OSError):
            now = path, os.stat(path).st_mtime_ns
            first = _linked.setdefault(elf.soname(Path(path)) or path, now)
            if first != now and (first[0] == path or not filecmp.cmp(first[0], path)):
                warnings.warn(
                    f"{path} differs from the {first[0]} that this process loaded earlier, which"
                    " stays in use. Restart Python, or use sources= or a static archive",
                    RuntimeWarning,
                    stacklevel=5,
                )


def _open(path: str, shared: Sequence[str], title: str) -> ctypes.CDLL:
    with contextlib.suppress(OSError):
        return ctypes.CDLL(path)
    # Once loaded, a library satisfies its soname wherever its file is.
    for each in reversed(shared):
        with contextlib.suppress(OSError):
            ctypes.CDLL(each)
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise BuildError(f"{title}: {_explain(str(error).removeprefix(path + ': '))}") from None


def _explain(problem: str) -> str:
    from jaxsplice._build.diagnose import demangle  # Here, to keep js.load quick.

    if clash := _VERSION_CLASH.search(problem):
        try:
            newer = os.path.realpath(find_compiler().ask("-print-file-name=libstdc++.so.6"))
        except BuildError:
            newer = "/path/to/newer/libstdc++.so.6"
        return (
            f"the library needs {clash[2]} from the compiler's libstdc++, {newer}, but this"
            f" process has loaded the older {clash[1]}. Update that one (conda install -c"
            f" conda-forge libstdcxx-ng), start Python with LD_PRELOAD={newer}, or build with"
            " flags=['-static-libstdc++']"
        )
    if undefined := re.search(r"undefined symbol: ([^\s,]+)", problem):
        return (
            f"{problem.replace(undefined[1], demangle(undefined[1]))}. Add the library that"
            " defines it to libraries="
        )
    if "cannot open shared object" in problem:
        return f"a library that it needs is missing: {problem}"
    if "failed to map segment" in problem:
        return f"{problem}. If its folder is mounted noexec, set JAXSPLICE_CACHE_DIR to another"
    return f"the library cannot be loaded: {problem}"


@contextlib.contextmanager
def _floating_point_kept() -> Iterator[None]:
    """A library linked with -ffast-math turns on flush-to-zero as it loads, for NumPy too."""
    libm, saved = ctypes.CDLL("libm.so.6"), ctypes.create_string_buffer(256)
    libm.fegetenv(saved)
    try:
        yield
    finally:
        libm.fesetenv(saved)
