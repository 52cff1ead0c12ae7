"""macOS on Arm: its folders and file names, Apple's linker and loader, and what libSystem tells.

Each public name means what it does in `linux`.
"""

import contextlib
import ctypes
import functools
import os
import platform
import re
import struct
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from jaxsplice._os import macho, posix
from jaxsplice._os.cpu import Cpu

NAME = "macOS"

# The machine and the process.

THREAD_STACK = 512 << 10  # The default. jaxlib 0.10.2 runs programs on threads that ask for none.

_LIBSYSTEM = "/usr/lib/libSystem.B.dylib"
# The instructions that a saved library records. Every Apple processor has the first, and none SVE.
_FEATURES = frozenset({"atomics", "asimddp", "asimdhp"})
_LATER_FEATURES = ("bf16", "i8mm", "sme")
_EXECUTABLE = 4  # VM_PROT_EXECUTE
_REGION_WORDS = 12  # The size of a vm_region_submap_short_info_64, which starts with its rights.
_THREAD_BY_ID = 15  # PROC_PIDTHREADID64INFO
_THREAD_TIMES = struct.Struct("<QQ96x")  # A proc_threadinfo, which starts with nanoseconds.


@functools.cache
def _libsystem() -> ctypes.CDLL:
    return ctypes.CDLL(_LIBSYSTEM)


def _sysctl(name: str) -> bytes:
    """A text, or a number as far as its first zero byte. Empty for a name that the system lacks."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(255)
    _libsystem().sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


@functools.cache
def this_cpu() -> Cpu:
    # With nothing to tell two machines apart, they must not share native code.
    model = _sysctl("machdep.cpu.brand_string").decode() or platform.node()
    later = {each for each in _LATER_FEATURES if _sysctl(f"hw.optional.arm.FEAT_{each.upper()}")}
    return Cpu(platform.machine(), model, _FEATURES | later)


def usable_cores() -> int:
    return os.cpu_count() or 1


def home_of_code(address: int) -> str | None:
    library, info = _libsystem(), (ctypes.c_int * _REGION_WORDS)()
    start, size = ctypes.c_uint64(address), ctypes.c_uint64()
    # The system's libraries lie in a map within the process's own, so ask for the innermost.
    depth, count = ctypes.c_uint(255), ctypes.c_uint(_REGION_WORDS)
    task = ctypes.c_uint.in_dll(library, "mach_task_self_")
    failed = library.mach_vm_region_recurse(
        task, *map(ctypes.byref, (start, size, depth, info, count))
    )
    # For an address in no region, the answer is about the next one.
    if failed or not 0 <= address - start.value < size.value or not info[0] & _EXECUTABLE:
        return None
    place = (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the file's name.
    library.dladdr(ctypes.c_void_p(address), place)
    return os.fsdecode(place[0]) if place[0] else hex(address)


def thread_seconds(native_id: int) -> float:
    info = ctypes.create_string_buffer(_THREAD_TIMES.size)  # A failure leaves it zero.
    ask = _libsystem().proc_pidinfo
    ask(os.getpid(), _THREAD_BY_ID, ctypes.c_uint64(native_id), info, len(info))
    return sum(_THREAD_TIMES.unpack(info)) / 1e9


# Where things are installed.

_XCODE, _TOOLS = "/Applications/Xcode.app/Contents/Developer", "/Library/Developer/CommandLineTools"
_SELECTED = ("/var/select/developer_dir", "/var/db/xcode_select_link")  # By xcode-select.
_INSTALLERS = {"g++": "xcode-select --install", "gfortran": "brew install gcc"}
_APPLES_COMPILER = re.compile(r"/usr/bin/(cc|gcc|clang|(c|g|clang)\+\+)")
_SDK = re.compile(r".*/MacOSX[\d.]*\.sdk(?=/)")
_SYSTEM_LIBRARIES = re.compile(r"(.*\.sdk)?/(usr/lib|System/Library)(/.*)?")

HEADER_FOLDER = f"{_TOOLS}/SDKs/MacOSX.sdk/usr/include"
# What else compilers and linkers read from the environment.
TOOL_VARIABLES: tuple[str, ...] = ("SDKROOT", "DEVELOPER_DIR", "MACOSX_DEPLOYMENT_TARGET")
LOADER_PATH_VARIABLE = "DYLD_LIBRARY_PATH"
OPENMP_ADVICE = (
    "Apple's compiler has no OpenMP of its own. Run 'brew install llvm libomp', and set"
    " CXX=/opt/homebrew/opt/llvm/bin/clang++"
)

HAS_CUDA = False  # So none of these four is ever found.
CUDA_HOME = Path("/usr/local/cuda")
CUDA_DRIVER = "libcuda.dylib"
GPU_MANAGEMENT = "libnvidia-ml.dylib"
CUDA_RUNTIME_NEEDS: tuple[str, ...] = ()


def header_roots(read: Iterable[str]) -> list[str]:
    """An SDK may be anywhere. Besides its headers and frameworks, Clang reads its settings."""
    sdks = {match[0] for match in map(_SDK.match, read) if match}
    return [_XCODE, _TOOLS, "/usr/local/include", *sdks]


def library_folders(compilers: Sequence[str]) -> list[str]:
    """Homebrew's come first. The system's own libraries are only stubs, in the SDK."""
    sdk = os.environ.get("SDKROOT") or _usual_sdk()
    stubs = [f"{sdk}/usr/lib", f"{sdk}/System/Library/Frameworks"]
    return ["/opt/homebrew/lib", "/usr/local/lib", *compilers, *stubs]


def _usual_sdk() -> str:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["/usr/bin/xcrun", "--show-sdk-path"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return f"{_TOOLS}/SDKs/MacOSX.sdk"


def is_system_folder(folder: str | Path) -> bool:
    return _SYSTEM_LIBRARIES.fullmatch(str(folder)) is not None


def real_program(path: str) -> str:
    """The compilers in /usr/bin, g++ among them, only start the Clang of the developer tools."""
    path = os.path.realpath(path)
    if not _APPLES_COMPILER.fullmatch(path):
        return path
    homes = filter(None, (os.environ.get("DEVELOPER_DIR"), *_SELECTED, _XCODE, _TOOLS))
    toolchain = "Toolchains/XcodeDefault.xctoolchain"
    within = (toolchain, f"Contents/Developer/{toolchain}", "")
    places = (os.path.join(home, each, "usr/bin/clang") for home in homes for each in within)
    return os.path.realpath(next(filter(os.path.isfile, places), "/usr/bin/clang"))


def is_system_program(path: str) -> bool:
    return path.startswith((f"{_XCODE}/", f"{_TOOLS}/"))


def how_to_install(debian: str, fedora: str) -> str:
    return f"  macOS:           {_INSTALLERS[debian]}\n"


# The files of libraries.

SHARED_SUFFIX = ".dylib"

_LIBRARY_FILE = re.compile(r"lib(.+?)(?:\.\d+|\.[A-Z])*\.(?:a|dylib|tbd|so)")
# The variables of the linker and of our headers, and the one that initializers.h always has.
_HARMLESS = re.compile(rf"_dyld_private|__dso_handle|{posix.OUR_VARIABLES}")
_IN_EVERY_LIBRARY = "_ZN2js6detailL14names_are_keptE"


def shared_file(name: str) -> str:
    return f"lib{name}{SHARED_SUFFIX}"


def name_of_library(file: str) -> str | None:
    match = _LIBRARY_FILE.fullmatch(file)
    return match[1] if match else None


def is_math_library(file: Path) -> bool:
    """That is libSystem, to which libm, libc, libdl and libpthread are links."""
    return not {"m", "System"}.isdisjoint(map(name_of_library, (file.name, file.resolve().name)))


def files_of_library(name: str, listed: Collection[str]) -> list[str]:
    """Wheels have only libz.1.dylib. A framework, such as Accelerate, is a folder."""
    pattern = re.compile(rf"lib{re.escape(name)}((?:\.\d+)+)\.dylib")
    order = [shared_file(name), f"lib{name}.tbd", f"lib{name}.so"]
    order += [*posix.newest_first(pattern, listed), f"lib{name}.a"]
    found = [each for each in [name] * bool(name_of_library(name)) + order if each in listed]
    if (folder := f"{name}.framework") in listed:
        found += [f"{folder}/{name}.tbd", f"{folder}/{name}"]
    return found


def describe_files_of_library(name: str) -> str:
    return f"lib{name}.dylib, lib{name}.N.dylib, lib{name}.tbd, lib{name}.a and {name}.framework"


def name_in_loader(library: str) -> str | None:
    return macho.install_name(Path(library))


def defined_symbols(library: Path, symbols: Collection[str]) -> set[str]:
    return macho.defined(library, symbols)


def has_own_state(library: Path) -> bool:
    """Initializers count too, as a second copy cannot be kept from running them."""
    names = macho.variables(library)
    if _IN_EVERY_LIBRARY not in names or macho.has_initializers(library):
        return True
    return not all(map(_HARMLESS.fullmatch, names))


# Linking.

# As Apple's linker and LLVM's report it. Either may have demangled it. Xcode 15's has no quotes.
_UNDEFINED = re.compile(r'^ +"?(.+?)"?, referenced from:|undefined symbol: (.+)', re.MULTILINE)


def link_options(run_path: Iterable[str], *, allow_undefined: bool) -> list[str]:
    """A bundle, as it has no install name by which the loader could take it for another."""
    # The loader merges the inline functions and variables that any two libraries export.
    options = ["-exported_symbol", "_js_*"]
    if allow_undefined:
        options += ["-undefined", "dynamic_lookup"]
    for folder in run_path:
        options += ["-rpath", folder]
    return ["-bundle", *(word for option in options for word in ("-Xlinker", option))]


def redirect_initializers(library: Path, symbol: str) -> None:
    """An edit would break the library's signature. `files_to_load` guards its initializers.

    So the library is never told that it may skip destructors.
    """


def exits_to_catch(library: Path) -> list[str]:
    """None, as no library may jump."""
    return []


def wrap_options(symbols: Sequence[str]) -> list[str]:
    """This linker has no such option."""
    return []


def link_by_name(file: str) -> list[str]:
    """The linker records a library's install name, however it was found."""
    return [file]


def in_any_order(libraries: Sequence[str]) -> list[str]:
    """This linker always goes back to earlier archives."""
    return [*libraries]


def files_of_link_flag(value: str) -> list[str]:
    return [f"lib{value}.{suffix}" for suffix in ("tbd", "dylib", "so", "a")]


def undefined_symbols(printed: str) -> list[str]:
    names = (apple or llvm for apple, llvm in _UNDEFINED.findall(printed))
    return list(dict.fromkeys(re.sub(r"^_(?=[\w$]+$)", "", each) for each in names))


# Loading.

uncaught_exception = posix.uncaught_exception
floating_point_kept = functools.partial(posix.floating_point_kept, _LIBSYSTEM)
demangle = functools.partial(posix.demangle, "/usr/lib/libc++abi.dylib")


def files_to_load(library: str, shared: Sequence[str]) -> list[str]:
    """The library itself comes first if it has initializers, since nothing else guards those."""
    origin, folders = os.path.dirname(library), macho.run_path(Path(library))
    first = [*filter(None, os.environ.get(LOADER_PATH_VARIABLE, "").split(":"))]
    itself = macho.has_initializers(Path(library))
    found = [library] if itself else []
    for name in macho.needed(Path(library)):
        # To try the library itself, a child process needs even those that this one has loaded.
        if is_system_folder(os.path.dirname(name)) or (not itself and posix.is_loaded(name)):
            continue
        places = [os.path.join(each, os.path.basename(name)) for each in first]
        places += [name.replace("@rpath", each) for each in folders] or [name]
        places = [each.replace("@loader_path", origin) for each in places]
        places += [each for each in shared if name_in_loader(each) == name]
        found += [*filter(os.path.isfile, places)][:1]
    return found


@contextlib.contextmanager
def file_in_memory(name: str, contents: bytes) -> Iterator[Path]:
    """The loader takes only files, so this is one in a new private folder, for the block alone."""
    with tempfile.TemporaryDirectory(prefix="jaxsplice-") as folder:
        path = Path(folder, name.replace("/", "-") + SHARED_SUFFIX)
        path.write_bytes(contents)
        yield path


def explain_load_failure(problem: str, compilers_copy: Callable[[str], str]) -> str:
    problem = re.sub(r"^dlopen\(.*?, (0x)?\w+\): ", "", problem)
    if missing := re.search(r"Library not loaded: '?(.+?)'?$", problem, re.MULTILINE):
        return posix.missing_library(missing[1] + problem[missing.end() :])
    if "newer than running OS" in problem:
        return f"{problem}\nBuild it with MACOSX_DEPLOYMENT_TARGET set to this version of macOS"
    if undefined := re.search(r"(?i)symbol not found(?:: | in flat namespace ')(_[\w$]+)", problem):
        return (
            f"{problem.replace(undefined[1], demangle(undefined[1][1:]))}\nAdd the library that"
            " defines it to libraries=, or update that library"
        )
    return f"the library cannot be loaded: {problem}"
