"""A library's device code, which is built or opened only when a GPU program needs it."""

import abc
import functools
import hashlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from jaxsplice._build import cache, elf, glue, loader, search
from jaxsplice._build.declarations import Declarations, declare
from jaxsplice._build.request import Request
from jaxsplice._build.stamps import digest_file
from jaxsplice._errors import BuildError

if TYPE_CHECKING:
    from jaxsplice._build.archive import DeviceBuild
    from jaxsplice._build.cuda_split import Part

_first_digests: dict[str, str] = {}


@dataclass(frozen=True)
class Contents:
    declared: Declarations
    generated: bool
    capturable: tuple[str, ...]


class DeviceCode(abc.ABC):
    """Either the launchers of a library, or the launches generated for it."""

    def __init__(self, key: str) -> None:
        # No two runs of nvcc give the same bytes, so the key is made from the text.
        self.key = key
        self.exact_key = ""  # The key and the machine code's digest, once that is loaded.
        self._binary: loader.Binary | None = None
        self._lock = threading.Lock()

    @functools.cached_property
    def contents(self) -> Contents | None:
        """What it holds. This needs no nvcc."""
        return self._describe()

    def load(self) -> loader.Binary:
        with self._lock:
            self._binary = self._binary or self._open()
            return self._binary

    def _key_for(self, digest: str) -> str:
        """Other code from the same text, as after a linked library changed, gets its own key."""
        self.exact_key = f"{self.key}-{digest[:16]}"
        return self.key if _first_digests.setdefault(self.key, digest) == digest else self.exact_key

    @abc.abstractmethod
    def _describe(self) -> Contents | None: ...

    @abc.abstractmethod
    def _open(self) -> loader.Binary: ...


class _FromSource(DeviceCode):
    part: "Part | None"

    def _describe(self) -> Contents | None:
        part = self.part
        return Contents(part.request.declared, part.generated, part.capturable) if part else None

    def _open(self) -> loader.Binary:
        from jaxsplice._build import cuda_plan  # Here, to keep importing jaxsplice quick.

        assert self.part is not None
        started, built = time.time(), cuda_plan.build(self.part)
        loader.warn_if_stale(built.shared)
        key, declared = self._key_for(built.product.digest), self.part.request.declared
        binary = loader.open_library(built.product.path, key, declared, built.shared)
        cache.trim(started)
        return binary


class Launchers(_FromSource):
    def __init__(self, part: "Part") -> None:
        request, self.part = part.request, part
        files = [digest_file(path) for path in request.sources]
        options = [request.declared.texts, request.declared.types, request.flags, request.parallel]
        super().__init__(cache.fingerprint(part.texts, files, options))


class Generated(_FromSource):
    def __init__(self, request: Request, cpu_key: str) -> None:
        super().__init__(cache.fingerprint(cpu_key, request.flags))
        self._request = request

    @functools.cached_property
    def part(self) -> "Part | None":  # type: ignore[override]
        from jaxsplice._build import cuda_split

        return cuda_split.generated(self._request)


class Saved(DeviceCode):
    def __init__(self, build: "DeviceBuild", path: Path) -> None:
        super().__init__(build.key)
        if glue.witness(build.signatures, build.types).encode() not in build.code:
            raise BuildError(
                f"{path} has a manifest that does not describe its code; save it again"
            )
        self._build, self._folder = build, path.parent.absolute()

    def _describe(self) -> Contents:
        build = self._build
        return Contents(declare(build.signatures, build.types), build.generated, build.capturable)

    def _open(self) -> loader.Binary:
        build = self._build
        folders = [*search.local_folders([self._folder]), Path("/usr/local/cuda/lib64")]
        found = ([f / name for f in folders if (f / name).is_file()] for name in build.shared)
        shared = [str(paths[0]) for paths in found if paths]
        key = self._key_for(hashlib.sha256(build.code).hexdigest())
        return loader.open_bytes(build.code, key, self._describe().declared, shared)


def pack(request: Request, cpu_key: str, live_keys: list[str] | None) -> Iterator["DeviceBuild"]:
    """The builds to save. With no nvcc, JS_KERNEL functions are saved for the CPU alone."""
    from jaxsplice._build import cuda_plan, cuda_split
    from jaxsplice._build.archive import DeviceBuild
    from jaxsplice._build.cuda_toolchain import nvcc_path

    _, launchers = cuda_split.split(request)
    codes: list[_FromSource] = [Launchers(launchers)] if launchers else []
    if codes and live_keys is not None and codes[0].key not in live_keys:
        raise BuildError(
            f"{request.declared.title}: a file has changed since this library was built. Call"
            " js.native again, and save its result"
        )
    if nvcc_path():
        codes.append(Generated(request, cpu_key))
    for code in codes:
        if code.part is not None:
            built = cuda_plan.build(code.part, saving=True)
            yield DeviceBuild(
                key=code.key,
                generated=code.part.generated,
                capturable=code.part.capturable,
                signatures=tuple(code.part.request.declared.texts),
                types=code.part.request.declared.types,
                shared=tuple(elf.soname(Path(each)) or Path(each).name for each in built.shared),
                code=built.product.path.read_bytes(),
            )
