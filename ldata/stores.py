"""`python -m ldata.stores` lists, checks and removes prepared data."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from rich.filesize import decimal

from ldata.common.cache_layout import DOWNLOADS, download_folder, store_folders
from ldata.common.errors import UserError, check_number, some
from ldata.common.files import cache_folder
from ldata.common.printable import printable
from ldata.store import upkeep

_KEY_SHOWN = 8


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status: 1 if a check finds faults, 2 for a mistake, and else 0."""
    parser = argparse.ArgumentParser("python -m ldata.stores", description="Lists, checks and removes prepared data.")
    parser.add_argument("action", nargs="?", default="list", choices=("list", "check", "remove"))
    parser.add_argument("keys", nargs="*", metavar="KEY", help="the start of a listed key, or 'downloads'")
    parser.add_argument("--unused-for", type=float, metavar="DAYS", help="remove only what no run has opened since")
    parser.add_argument("--cache-dir", help="as data.cache_dir")
    options = parser.parse_intermixed_args(arguments)
    try:
        cache = cache_folder(options.cache_dir)
        folders = [_find(cache, key) for key in options.keys] if options.keys else store_folders(cache)
        if options.action == "remove":
            _remove(cache, folders, are_named=bool(options.keys), days=options.unused_for)
        elif options.unused_for is not None:
            raise UserError("--unused-for is for the action remove. Add that.")
        elif options.action == "check":
            return _check(cache, folders)
        else:
            _list(cache, folders)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


def _find(cache: Path, key: str) -> Path:
    """Returns the one store whose key starts with `key`, or the folder of the downloads."""
    folders = store_folders(cache)
    if download_folder(cache).exists():
        folders.append(download_folder(cache))
    matches = [folder for folder in folders if key and folder.name.startswith(key)]
    # The downloads must be named in full.
    if len(matches) != 1 or (matches[0].name == DOWNLOADS) != (key == DOWNLOADS):
        raise UserError(f"{key!r} names no single store in {cache}. Give a key that python -m ldata.stores lists.")
    return matches[0]


def _list(cache: Path, folders: Sequence[Path]) -> None:
    sources = upkeep.sources_by_input(cache)
    print(f"{cache} holds {len(store_folders(cache))} store(s)")
    for folder in folders:
        if folder.name != DOWNLOADS:
            _print_store(folder, sources)
    downloads = download_folder(cache)
    if downloads.is_dir():
        print(f"downloads {decimal(upkeep.size_of(downloads)):>9}")


def _print_store(store: Path, sources: Mapping[str, set[str]]) -> None:
    key_and_size = f"{store.name[:_KEY_SHOWN]}  {decimal(upkeep.size_of(store)):>9}"
    try:
        manifests = upkeep.manifests_in(store).values()
    except UserError:
        print(f"{key_and_size}  in a newer format")
        return
    rows = sum(manifest.rows for manifest in manifests)
    last_use = datetime.fromtimestamp(upkeep.last_use(store))
    print(f"{key_and_size}  {rows:>13,} rows  used {last_use:%Y-%m-%d}  {upkeep.recipe_of(store)}")
    places = {place for manifest in manifests for place in sources.get(manifest.digest, ())}
    if places:
        print(f"{'':{_KEY_SHOWN}}  from {printable(some(sorted(places), 3))}")


def _check(cache: Path, folders: Sequence[Path]) -> int:
    """Prints the faults of the stores, and returns the exit status."""
    if not folders:
        raise UserError(f"{cache} holds no store. Name the cache with --cache-dir.")
    faults = [fault for folder in folders for fault in upkeep.faults_in(folder)]
    if not faults:
        print(f"All files of {len(folders)} store(s) are whole.")
        return 0
    print("\n".join(faults))
    print("A run that has the source and can write here prepares those again.")
    return 1


def _remove(cache: Path, folders: Sequence[Path], *, are_named: bool, days: float | None) -> None:
    if days is not None:
        check_number("--unused-for", days, 2)  # uses are noted once a day
        if any(folder.name == DOWNLOADS for folder in folders):
            raise UserError("The use of downloads is not noted. Remove them without --unused-for.")
    elif not are_named:
        raise UserError("Say what to remove: keys that python -m ldata.stores lists, or --unused-for DAYS.")
    sources = upkeep.sources_by_input(cache)
    for folder in dict.fromkeys(folders):  # two keys may name one store
        key = DOWNLOADS if folder.name == DOWNLOADS else folder.name[:_KEY_SHOWN]
        lost = [] if are_named else upkeep.lost_sources(folder, sources)
        if lost:
            names = printable(some(lost, 3))
            print(f"{key}: kept, since it may be the only copy of {names}. To remove from it, name it.")
        else:
            print(f"{key}: freed {decimal(upkeep.remove(folder, days))}")


if __name__ == "__main__":
    sys.exit(main())
