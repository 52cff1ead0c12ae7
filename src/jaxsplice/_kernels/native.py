"""Compiled functions as kernels."""

from collections.abc import Mapping
from typing import Any

from jaxsplice import _runtime
from jaxsplice._kernels import handlers
from jaxsplice._kernels.kernel import Access, Kernel, Target, encode_statics, unique_key
from jaxsplice._signature import Signature, Statics, Variant


class NativeKernel(Kernel):
    """Compiled functions that follow the kernel ABI, one for each variant.

    `key` identifies the code. Kernels with the same `serial` name run one at a time. `data` reaches
    the function as `JsCall.data`.
    """

    contiguous = True

    # A library is never unloaded, and an exported program may call it after its ops are dropped.
    _loaded: dict[str, Target] = {}  # noqa: RUF012

    def __init__(
        self,
        signature: Signature,
        key: str,
        addresses: Mapping[Variant, int],
        serial: str | None = None,
        data: int = 0,
        exportable: bool = True,
        access: Any = Access.NONE,
    ) -> None:
        super().__init__(signature, access)
        self.exportable = exportable and access is Access.NONE
        self.serial = serial
        self.key = f"{key}/{signature.title}/{'serial' if serial else 'parallel'}"
        if not exportable:
            self.key = unique_key(self.key)
        self._targets = {}
        for variant, address in addresses.items():
            name = "/".join([self.key, *(dtype.name for dtype in variant)])
            target = self._loaded.get(name)
            if target is None:
                found = _runtime.add_native(name, self.layout(variant), address, data, serial or "")
                target = Target(handlers.CPU, name, registration=found)
            self._targets[variant] = self._loaded.setdefault(name, target) if exportable else target

    def target(self, variant: Variant, statics: Statics, platform: str) -> Target | None:
        found = self._targets.get(variant) if platform == "cpu" else None
        if found is None:
            return None
        # jax.export refuses a program that keeps anything alive, and `_loaded` keeps these.
        kept = None if self.exportable else found.registration
        return Target(found.handler, found.key, encode_statics(statics), kept)
