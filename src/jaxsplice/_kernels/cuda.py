"""Native functions on a GPU, and host code in a GPU program."""

import contextlib
import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxsplice import _runtime
from jaxsplice._build.cuda_code import DeviceCode
from jaxsplice._kernels import handlers
from jaxsplice._kernels.kernel import Access, Target, encode_statics
from jaxsplice._kernels.native import NativeKernel
from jaxsplice._signature import Signature, Statics, Variant

# Device code is never unloaded, and an exported program may call it after its ops are dropped.
_kernels: defaultdict[str, list[tuple["LibraryKernel", DeviceCode]]] = defaultdict(list)
_registrations: dict[str, Any] = {}


# A GPU program finds its kernels by key as it runs, and may still be queued when JAX drops it. So
# its Python functions are kept until js.sync, or until far more have retired than XLA can queue.
_retired: deque[Any] = deque(maxlen=4096)


class _Lease:
    """A program's hold on a kernel."""

    def __init__(self, registration: Any) -> None:
        self._registration, self._retire = registration, _retired.append

    def __del__(self) -> None:
        self._retire(self._registration)


def release_retired(wait_for_all_threads: Callable[[], None]) -> None:
    """Lets go of the Python functions of programs that were dropped."""
    held = _retired.copy()
    if held:
        wait_for_all_threads()
        for registration in held:
            with contextlib.suppress(ValueError):  # Another thread came first.
                _retired.remove(registration)
        del held, registration
        _runtime.release_pending()


def staged(on_cpu: Target) -> Target:
    """The same kernel in a GPU program. The handler copies through pinned memory."""
    lease = None if on_cpu.registration is None else _Lease(on_cpu.registration)
    return dataclasses.replace(on_cpu, handler=handlers.CUDA, registration=lease)


class LibraryKernel(NativeKernel):
    """A function of a library, which may have code for the CPU, the GPU or both."""

    def __init__(
        self,
        signature: Signature,
        key: str,
        addresses: Mapping[Variant, int],
        device: Sequence[DeviceCode],
        serial: str | None,
        access: Any,
    ) -> None:
        super().__init__(signature, key, addresses, serial, access=access)
        self._device = device
        for code in device if access is Access.NONE else ():
            known = _kernels[f"{code.key}/{signature.title}"]
            # The first stands for the plain key. The last may be newer code with the same text.
            known[1:] = [(self, code)]

    def target(self, variant: Variant, statics: Statics, platform: str) -> Target | None:
        if platform != "cuda":
            return super().target(variant, statics, platform)
        code = next((each for each in self._device if self._index_in(each) is not None), None)
        if code is None or code.contents is None:
            return None
        key = self._register(code, code.load().key, variant)
        capturable = self.signature.title in code.contents.capturable
        handler = handlers.CUDA_CAPTURABLE if capturable else handlers.CUDA
        return Target(handler, key, encode_statics(statics))

    def _index_in(self, code: DeviceCode) -> int | None:
        titles = [each.title for each in code.contents.declared.kernels] if code.contents else []
        return titles.index(self.signature.title) if self.signature.title in titles else None

    def _register(self, code: DeviceCode, library: str, variant: Variant) -> str:
        key = "/".join([library, self.signature.title, "cuda", *(dtype.name for dtype in variant)])
        contents, index = code.contents, self._index_in(code)
        if key not in _registrations and contents and index is not None:
            _registrations[key] = _runtime.add_cuda(
                key,
                self.layout(variant),
                code.load().addresses(index)[variant],
                contents.generated,
                self.signature.title in contents.capturable,
                self.serial or "",
            )
        return key


def _resolve(key: str) -> str:
    """Loads the code that an exported program names. Returns why it could not, if it knows."""
    library, _, rest = key.partition("/")
    title, found, _ = rest.partition("/cuda")
    try:
        for kernel, code in (
            _kernels.get(f"{library.partition('-')[0]}/{title}", ()) if found else ()
        ):
            if kernel._index_in(code) is not None and library in (code.load().key, code.exact_key):
                for variant in kernel.signature.variants():
                    kernel._register(code, library, variant)
                break
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


_runtime.set_cuda_resolver(_resolve)
