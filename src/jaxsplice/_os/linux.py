"""Linux: its folders and file names, the GNU linker and loader, and what /proc tells."""

import contextlib
import ctypes
import functools
import os
import platform
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from jaxsplice._os import elf, jumps, posix
from jaxsplice._os.cpu import Cpu

NAME = "Linux"

# The machine and the process.

THREAD_STACK = 8 << 20  # The bytes that a kernel can count on, whichever thread runs it.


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


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))  # type: ignore[attr-defined]  # When checked for macOS.


def home_of_code(address: int) -> str | None:
    """The file that holds the code at an address, or None if there is no code there.

    Generated code has no file, so the address itself stands in.
    """
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        spans = (re.match(r"(\w+)-(\w+) ..x[^/]*(.*)", line) for line in maps)
        for span in filter(None, spans):
            if int(span[1], 16) <= address < int(span[2], 16):
                return span[3] or hex(address)
        return None
    return hex(address) if 0 < address < 2**64 else None


def thread_seconds(native_id: int) -> float:
    """The CPU time of one of this process's threads, or zero if it has ended."""
    try:
        after_name = Path(f"/proc/self/task/{native_id}/stat").read_bytes().rpartition(b")")[2]
    except OSError:
        return 0.0
    return sum(map(int, after_name.split()[11:13])) / os.sysconf("SC_CLK_TCK")


# Where things are installed.

HEADER_FOLDER = "/usr/include"
# What else compilers and linkers read from the environment.
TOOL_VARIABLES: tuple[str, ...] = ("LD_RUN_PATH",)
LOADER_PATH_VARIABLE = "LD_LIBRARY_PATH"
OPENMP_ADVICE = "This compiler's OpenMP is not installed. Install libomp, or set CXX=g++"

HAS_CUDA = True
CUDA_HOME = Path("/usr/local/cuda")
CUDA_DRIVER = "libcuda.so.1"
GPU_MANAGEMENT = "libnvidia-ml.so.1"
CUDA_RUNTIME_NEEDS: tuple[str, ...] = ("-ldl", "-lrt")

_SYSTEM_LIBRARIES = re.compile(r"(/usr)?/lib(64)?(/[^/]*-linux-[^/]*|/gcc/.*)?")


def header_roots(read: Iterable[str]) -> list[str]:
    """Folders that hold the system's headers, and its compilers', among the files that one read."""
    return [HEADER_FOLDER, "/usr/local/include", "/usr/lib", "/usr/lib64"]


def library_folders(compilers: Sequence[str]) -> list[str]:
    """Where libraries are installed, given the folders that the compiler names, if any."""
    return ["/usr/local/lib", *(compilers or ("/usr/lib64", "/usr/lib"))]


def is_system_folder(folder: str | Path) -> bool:
    """Whether the loader finds the folder's libraries unaided, and the compiler their headers."""
    return _SYSTEM_LIBRARIES.fullmatch(str(folder)) is not None


def real_program(path: str) -> str:
    """The file that does the work of a program."""
    return os.path.realpath(path)


def is_system_program(path: str) -> bool:
    return os.path.realpath(path).startswith(("/usr/bin/", "/usr/lib/", "/usr/lib64/"))


def how_to_install(debian: str, fedora: str) -> str:
    """Lines for a message, given the package's name in each family of systems."""
    return (
        f"  Debian, Ubuntu:  sudo apt install {debian}\n"
        f"  Fedora, RHEL:    sudo dnf install {fedora}\n"
    )


# The files of libraries.

SHARED_SUFFIX = ".so"

_LIBRARY_FILE = re.compile(r"lib(.+?)\.(?:a|so(?:\.\d+)*)")


def shared_file(name: str) -> str:
    return f"lib{name}{SHARED_SUFFIX}"


def name_of_library(file: str) -> str | None:
    """The name by which a file is linked: "z" for libz.so.1, and None for what is no library."""
    match = _LIBRARY_FILE.fullmatch(file)
    return match[1] if match else None


def is_math_library(file: Path) -> bool:
    """Whether it is the system's own home of the functions in <cmath>."""
    return name_of_library(file.name) == "m"


def files_of_library(name: str, listed: Collection[str]) -> list[str]:
    """Those of a folder's files that are the library, best first. Wheels have only libz.so.1."""
    pattern = re.compile(rf"lib{re.escape(name)}\.so((?:\.\d+)+)")
    exact = [name] if name_of_library(name) else []
    order = [*exact, shared_file(name), *posix.newest_first(pattern, listed), f"lib{name}.a"]
    return [each for each in order if each in listed]


def describe_files_of_library(name: str) -> str:
    return f"lib{name}.so, lib{name}.so.N and lib{name}.a"


def name_in_loader(library: str) -> str | None:
    """The name under which other libraries ask for this one, if it states any."""
    return elf.soname(Path(library))


def defined_symbols(library: Path, symbols: Collection[str]) -> set[str]:
    """Those of the symbols that an object, a shared library or a static archive defines."""
    return elf.defined(library, symbols)


# The variables of the toolchain and of our headers, which no kernel's result depends on.
_IN_EVERY_LIBRARY = re.compile(r"completed\.\d+")  # A static variable of the C runtime.
_HARMLESS = re.compile(
    rf"{_IN_EVERY_LIBRARY.pattern}|DW\.ref\..*|_ZStL8__ioinit|__dso_handle|{posix.OUR_VARIABLES}"
)


def has_own_state(library: Path) -> bool:
    """Whether two copies of a library might differ: it has variables."""
    names = elf.variables(library)
    # A linker may have dropped the names of static variables alone, as under -Wl,-x.
    if names is None or not any(map(_IN_EVERY_LIBRARY.fullmatch, names)):
        return True
    # On Arm, the compiler's runtime has variables that say which instructions the CPU has.
    return not all(_HARMLESS.fullmatch(name) or name.startswith("__aarch64_") for name in names)


# Linking.

_UNDEFINED = re.compile(
    r"undefined reference to [`']([^'\n]+)'|(?:undefined|hidden) symbol(?:: | `)([^'\s]+)"
)

_EXITS = frozenset(["exit", "abort", "__assert_fail"])


def link_options(run_path: Iterable[str], *, allow_undefined: bool) -> list[str]:
    """Compiler arguments for a shared library that prefers its own symbols to the process's."""
    # The old kind of run path also serves the libraries that ours depend on.
    options = ["-Bsymbolic", "--no-demangle", "--disable-new-dtags"]
    if not allow_undefined:
        options.append("--no-undefined")
    for folder in run_path:
        options += ["-rpath", folder]
    return ["-shared", "-pthread", *(word for option in options for word in ("-Xlinker", option))]


def redirect_initializers(library: Path, symbol: str) -> None:
    """Edits a linked library, so that its initializers run through the object `symbol`.

    The object also learns whether a failed call may skip the library's destructors.
    """
    elf.redirect_initializers(library, symbol, may_jump=jumps.are_safe(library))


def exits_to_catch(library: Path) -> list[str]:
    """The C library's ways to end a process that a library calls, if a jump may replace them."""
    called = sorted(_EXITS.intersection(elf.imported(library)))
    return called if called and jumps.are_safe(library) else []


def wrap_options(symbols: Sequence[str]) -> list[str]:
    """Arguments that send the calls of each symbol to `__wrap_<symbol>`."""
    return [f"-Wl,--wrap={symbol}" for symbol in symbols]


def link_by_name(file: str) -> list[str]:
    """Arguments that link a file without recording its folder, which other machines lack."""
    folder, name = os.path.split(file)
    return [f"-L{folder}", f"-l:{name}"]


def in_any_order(libraries: Sequence[str]) -> list[str]:
    """Arguments that link libraries so that each may use the symbols of any other."""
    return ["-Wl,--start-group", *libraries, "-Wl,--end-group"]


def files_of_link_flag(value: str) -> list[str]:
    """The file names that the linker tries for `-l<value>`."""
    return [value[1:]] if value.startswith(":") else [f"lib{value}.a", shared_file(value)]


def undefined_symbols(printed: str) -> list[str]:
    """The symbols that a linker could not find, from what it printed."""
    return list(dict.fromkeys(a or b for a, b in _UNDEFINED.findall(printed)))


# Loading.

_CXX_LIBRARY = "libstdc++.so.6"
_CLOSE_ON_EXEC = 1  # memfd_create's flag.
_VERSION_CLASH = re.compile(r"(/[^:]*libstdc\+\+[^:]*): version `([^']+)' not found")

uncaught_exception = posix.uncaught_exception
floating_point_kept = functools.partial(posix.floating_point_kept, "libm.so.6")
demangle = functools.partial(posix.demangle, _CXX_LIBRARY)


def files_to_load(library: str, shared: Sequence[str]) -> list[str]:
    """The files that loading a library would add to this process, and whose initializers may throw.

    The system's are left out. `shared` has files to take for those that the loader does not find.
    """
    origin = os.path.dirname(library)
    folders = [each.replace("$ORIGIN", origin) for each in elf.run_path(Path(library))]
    folders += os.environ.get(LOADER_PATH_VARIABLE, "").split(":")
    found = []
    for name in elf.needed(Path(library)):
        # A name with a slash is a path.
        places = [name] if "/" in name else [os.path.join(each, name) for each in folders if each]
        places += [each for each in shared if (name_in_loader(each) or Path(each).name) == name]
        file = None if posix.is_loaded(name) else next(filter(os.path.isfile, places), None)
        if file and not is_system_folder(os.path.dirname(file)):
            found.append(file)
    return found


@contextlib.contextmanager
def file_in_memory(name: str, contents: bytes) -> Iterator[Path]:
    """A path from which `contents` can be loaded, with no folder to write to.

    The file stays open unless the block fails: the loader knows a library by its path, and would
    take a later file with the same number for this one.
    """
    # conda-forge's Python has no os.memfd_create. Every C library that jaxlib runs on has this.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(os.fsencode(name), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(contents)
        yield Path(f"/proc/self/fd/{descriptor}")
    except BaseException:
        os.close(descriptor)
        raise


def explain_load_failure(problem: str, compilers_copy: Callable[[str], str]) -> str:
    """The loader's message, with advice. `compilers_copy` finds a file of the compiler's."""
    if clash := _VERSION_CLASH.search(problem):
        newer = compilers_copy(_CXX_LIBRARY)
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
        return posix.missing_library(problem)
    if "failed to map segment" in problem:
        return f"{problem}. If its folder is mounted noexec, set JAXSPLICE_CACHE_DIR to another"
    return f"the library cannot be loaded: {problem}"
