"""`js.save` and `js.load`: libraries that run where there is no compiler."""

from pathlib import Path

from jaxsplice._build.binary.archive import write_file
from jaxsplice._build.library import pack, unpack
from jaxsplice._build.request import PathLike, read_order
from jaxsplice._errors import BuildError
from jaxsplice._lowering.exported import expect_exported
from jaxsplice._native import Library


def save(library: Library, path: PathLike, *, derivatives: int = 0) -> None:
    """Writes a library as one file that `js.load` opens with no compiler, on any version of JAX.

    The file holds the signatures, a build for any CPU of this architecture, and faster builds for
    newer ones, and any device code. Rules are Python, so attach them again after loading.

    Args:
        library: What `js.native` or `js.load` returned.
        path: The file to write.
        derivatives: The order up to which to include the derivatives that `derive=` generates.

    Example:
        >>> import pathlib, tempfile
        >>> folder = tempfile.TemporaryDirectory()
        >>> path = pathlib.Path(folder.name, "twice.jsl")
        >>> lib = js.native("void twice(float x, float& y) { y = 2 * x; }", "twice(x: f32) -> f32")
        >>> js.save(lib, path)
        >>> print(js.load(path).twice(4.0))
        8.0
        >>> folder.cleanup()
    """
    if not isinstance(library, Library):
        raise TypeError(
            "js.save(lib, path) takes the whole library that js.native or js.load returned, not a"
            f" {type(library).__name__}"
        )
    target, code, order = Path(path), Library._code_of(library), read_order(derivatives)
    if not isinstance(code.origin, bytes):
        return write_file(target, pack(code.origin, code, order))
    if order and (code.derived is None or code.derived.refusal(order)):
        raise BuildError(
            f"a loaded library has no source to build derivatives={order} from. Save the result of"
            " js.native instead"
        )
    write_file(target, code.origin)


def load(path: PathLike) -> Library:
    """Opens a file that `js.save` or `jaxsplice build` wrote, with the best build for this CPU.

    The file holds machine code, so load only one that you trust.

    Example:
        >>> try:
        ...     js.load(np.__file__)
        ... except js.BuildError as error:
        ...     print("is not a jaxsplice library" in str(error))
        True
    """
    file = Path(path)
    try:
        data = file.read_bytes()
    except OSError as error:
        raise BuildError(f"cannot read the library {file}: {error.strerror}") from None
    expect_exported()
    return Library(unpack(data, file))
