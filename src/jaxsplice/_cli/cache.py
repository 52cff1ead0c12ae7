"""List or clear the build cache."""

import argparse
import time

from jaxsplice._build.cache import folder as cache_folder
from jaxsplice._build.cache import store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list")


def run(options: argparse.Namespace) -> int:
    folder = cache_folder.chosen_folder()
    if options.action == "clear":
        print(f"removed {cache_folder.shrink(folder, 0)} entries")
    else:
        for each in sorted(cache_folder.usage(folder), key=lambda each: each.last_used):
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(each.last_used))
            print(f"{used}  {_size(each.size):>10}  {store.activity_of(each.entry)}")
    print(summary())
    return 0


def summary() -> str:
    folder = cache_folder.chosen_folder()
    sizes = [each.size for each in cache_folder.usage(folder)]
    limit = _size(cache_folder.size_limit())
    return f"{folder}: {len(sizes)} entries, {_size(sum(sizes))} of {limit}"


def _size(count: int) -> str:
    return f"{count / 2**10:.0f} KiB" if count < 2**20 else f"{count / 2**20:.1f} MiB"
