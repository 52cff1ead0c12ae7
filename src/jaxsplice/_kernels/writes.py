"""The runtime's count of the writes to an object, as a method that every resource has."""

from jaxsplice import _runtime
from jaxsplice._kernels import handlers
from jaxsplice._kernels.kernel import Access, Kernel, Target
from jaxsplice._signature import Statics, Variant, parse


class WriteCount(Kernel):
    contiguous = False

    def __init__(self) -> None:
        super().__init__(parse("write_count() -> u32"), Access.READ)
        registration = _runtime.add_write_count("write_count", self.layout(()))
        self._target = Target(handlers.CPU, "write_count", registration=registration)

    def target(self, variant: Variant, statics: Statics, platform: str) -> Target | None:
        return self._target if platform == "cpu" else None
