"""`js.native`: C++ functions and classes as ops and resources."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxsplice._build import compiled, request
from jaxsplice._build.compiled import Compiled
from jaxsplice._build.declarations import Declarations, declare
from jaxsplice._build.request import PathLike, Paths, Request
from jaxsplice._build.source import read_source
from jaxsplice._kernels.cuda import LibraryKernel
from jaxsplice._kernels.kernel import Access
from jaxsplice._ops.op import Op
from jaxsplice._resources.native import NativeClass, native_class
from jaxsplice._signature import Signature


class Library:
    """What `js.native` and `js.load` return: one attribute for each declared name."""

    def __init__(self, code: Compiled) -> None:
        # Mangled names cannot clash with the user's.
        self.__code, self.__texts = code, list[str]()
        serial = None if code.parallel else code.key
        cpu, launchers = code.cpu, code.launchers
        if cpu:
            self.__add(cpu.declared, cpu, serial, on_gpu=False)
        if launchers and launchers.contents:
            declared = launchers.contents.declared
            # Only a class needs its code now, to tell its reads from its writes.
            self.__add(
                declared, launchers.load() if declared.classes else None, serial, on_gpu=True
            )

    def __add(self, declared: Declarations, binary: Any, serial: str | None, on_gpu: bool) -> None:
        def kernel(index: int, signature: Signature) -> LibraryKernel:
            access = Access.NONE
            if signature.owner:
                access = Access.READ if binary.is_const(index) else Access.WRITE
            addresses = {} if on_gpu else binary.addresses(index)
            code = self.__code
            return LibraryKernel(signature, code.key, addresses, code.device, serial, access)

        kernels = [
            kernel(index, signature)
            for index, signature in enumerate(declared.kernels)
            if signature.text not in self.__texts
        ]
        self.__texts += [text for text in declared.texts if text not in self.__texts]
        for each in kernels:
            if each.signature.owner is None:
                setattr(self, each.signature.name, Op(each))
        for index, signature in enumerate(declared.classes):
            (construct, destroy), type_info = binary.lifetime(index), binary.type_info(index)
            made = NativeClass(signature, binary.key, construct, destroy, type_info, serial, on_gpu)
            methods = [each for each in kernels if each.signature.owner == signature.name]
            setattr(self, signature.name, native_class(made, methods))

    def __getattr__(self, name: str) -> Any:
        names = ", ".join(each for each in vars(self) if not each.startswith("_Library__"))
        raise AttributeError(f"the library has no '{name}'; its signatures declare {names}")

    def __repr__(self) -> str:
        return f"<jaxsplice library: {'; '.join(self.__texts)}>"

    @staticmethod
    def _origin_of(library: "Library") -> tuple[str, Compiled]:
        """The library's key, and its code."""
        return library.__code.key, library.__code


def native(
    source: PathLike | None,
    *signatures: str,
    types: Mapping[str, Sequence[Any]] | None = None,
    cuda: PathLike | None = None,
    sources: Paths = (),
    include_dirs: Paths = (),
    library_dirs: Paths = (),
    libraries: Paths = (),
    flags: str | Iterable[str] | None = (),
    parallel: bool = True,
) -> Library:
    """Builds C++ source into a library with an op or a class for each signature.

    A function takes the signature's arguments, then its static keywords, then its results. The
    build happens now, and is cached.

    Args:
        source: C++ text, a `pathlib.Path`, or None. `jaxsplice.h` is included for you.
        *signatures: Such as `"scale(x: f32[n], *, k: float) -> f32[n]"` or `"class Table()"`.
        types: The choices for each type variable. The default is `f32` and `f64`.
        cuda: CUDA text or a `pathlib.Path`, with launchers and classes for the GPU.
        sources: More C, C++, Fortran and CUDA files.
        include_dirs: Folders to search for headers.
        library_dirs: Folders to search for `libraries` first.
        libraries: Names such as `"lapack"`, or paths of shared libraries and static archives.
        flags: More compiler flags. They follow the defaults, and so override them.
        parallel: False for code with global state, which then runs one call at a time.

    Example:
        >>> lib = js.native(
        ...     "template <class T> void square(T x, T& y) { y = x * x; }", "square(x: T) -> T"
        ... )
        >>> print(lib.square(jnp.arange(3.0)))
        [0. 1. 4.]
    """
    asked = Request(
        source=read_source(source),
        declared=declare(signatures, types),
        sources=request.read_files(sources, "sources"),
        include_dirs=request.read_folders(include_dirs, "include_dirs"),
        library_dirs=request.read_folders(library_dirs, "library_dirs"),
        libraries=request.read_libraries(libraries),
        flags=request.read_flags(flags),
        parallel=bool(parallel),
        debug=request.debugging(),
        cuda=None if cuda is None else read_source(cuda, "cuda"),
    )
    return Library(compiled.build(asked))
