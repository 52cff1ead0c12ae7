"""All the code of one library: for the CPU, and for the GPU.

Building, saving and loading each import their own modules, to keep importing jaxsplice quick.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from jaxsplice._build import cuda_code
from jaxsplice._build.cuda_code import DeviceCode
from jaxsplice._build.loader import Binary
from jaxsplice._build.request import Request
from jaxsplice._build.toolchain import this_cpu


@dataclass(frozen=True)
class Compiled:
    cpu: Binary | None
    launchers: DeviceCode | None
    generated: DeviceCode | None
    parallel: bool
    origin: Request | bytes  # What built it, or the file that it was loaded from.

    @property
    def device(self) -> list[DeviceCode]:
        return [code for code in (self.launchers, self.generated) if code]

    @property
    def key(self) -> str:
        return self.cpu.key if self.cpu else self.device[0].key


def build(request: Request) -> Compiled:
    """Launchers are built now, unless nvcc is missing and there is CPU code to use without it."""
    from jaxsplice._build import cuda_split
    from jaxsplice._build.library import build_and_load

    for_cpu, part = cuda_split.split(request)
    cpu = build_and_load(for_cpu) if for_cpu else None
    launchers = cuda_code.Launchers(part) if part else None
    if launchers:
        from jaxsplice._build.cuda_toolchain import nvcc_path

        if cpu is None or nvcc_path():
            launchers.load()
    generated = cuda_code.Generated(request, cpu.key) if cpu else None
    return Compiled(cpu, launchers, generated, request.parallel, request)


def pack(request: Request, live: Compiled | None = None) -> bytes:
    """The saved library shares the keys of the `live` one, so that exported programs find it."""
    from jaxsplice._build import archive, cuda_split, portable

    for_cpu, _ = cuda_split.split(request)
    if for_cpu is None:
        saved = archive.Archive("none", this_cpu().machine, (), {}, request.parallel, (), ())
    else:
        saved = portable.pack(for_cpu, live.key if live else None)
    live_keys = [code.key for code in live.device] if live else None
    device = tuple(cuda_code.pack(request, saved.key, live_keys))
    return archive.write(dataclasses.replace(saved, device=device))


def unpack(data: bytes, path: Path) -> Compiled:
    from jaxsplice._build import archive, portable

    saved = archive.read(data, str(path))
    portable.check_machine(saved, str(path))
    cpu = portable.unpack(saved, path) if saved.builds else None
    codes = {each.generated: cuda_code.Saved(each, path) for each in saved.device}
    return Compiled(cpu, codes.get(False), codes.get(True), saved.parallel, data)
