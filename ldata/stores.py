"""`python -m ldata.stores` lists, checks and removes prepared data."""

import argparse
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from rich.filesize import decimal

from ldata.common.errors import UserError, check_number, some
from ldata.common.files import cache_folder
from ldata.store import upkeep

_KEY_SHOWN = 8


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m ldata.stores", description="Lists, checks and removes prepared data.")
    parser.add_argument("action", nargs="?", default="list", choices=("list", "check", "remove"))
    parser.add_argument("keys", nargs="*", metavar="KEY", help="the start of a listed key, or 'downloads'")
    parser.add_argument("--unused-for", type=float, metavar="DAYS", help="remove only what no run has opened since")
    parser.add_argument("--cache-dir", help="as data.cache_dir")
    options = parser.parse_intermixed_args(arguments)
    try:
        cache = cache_folder(options.cache_dir)
        folders = [_find(cache, key) for key in options.keys] or upkeep.stores_in(cache)
        if options.action == "remove":
            _remove(cache, folders, bool(options.keys), options.unused_for)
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
    folders = [*upkeep.stores_in(cache), *cache.glob("downloads")]
    found = [folder for folder in folders if key and folder.name.startswith(key)]
    if len(found) != 1 or (found[0].name == "downloads") != (key == "downloads"):
        raise UserError(f"{key!r} names no single store in {cache}. Give a key that python -m ldata.stores lists.")
    return found[0]


def _list(cache: Path, folders: Sequence[Path]) -> None:
    sources = upkeep.sources_by_input(cache)
    print(f"{cache} holds {len(upkeep.stores_in(cache))} store(s)")
    for folder in (folder for folder in folders if folder.name != "downloads"):
        try:
            manifests = upkeep.manifests_in(folder)
        except UserError:
            print(f"{folder.name[:_KEY_SHOWN]}  {decimal(upkeep.size_of(folder)):>9}  in a newer format")
            continue
        rows, used = sum(each.rows for each in manifests.values()), upkeep.last_use(folder)
        print(
            f"{folder.name[:_KEY_SHOWN]}  {decimal(upkeep.size_of(folder)):>9}  {rows:>13,} rows  "
            f"used {datetime.fromtimestamp(used):%Y-%m-%d}  {upkeep.recipe_of(folder)}"
        )
        if places := sorted({place for each in manifests.values() for place in sources.get(each.digest, ())}):
            print(f"{'':{_KEY_SHOWN}}  from {some(places, 3)}")
    if (cache / "downloads").is_dir():
        print(f"downloads {decimal(upkeep.size_of(cache / 'downloads')):>9}")


def _check(cache: Path, folders: Sequence[Path]) -> int:
    if not folders:
        raise UserError(f"{cache} holds no store. Name the cache with --cache-dir.")
    faults = [fault for folder in folders for fault in upkeep.faults_in(folder)]
    mend = "A run that has the source and can write here prepares those again."
    print(*faults, mend if faults else f"All files of {len(folders)} store(s) are whole.", sep="\n")
    return int(bool(faults))


def _remove(cache: Path, folders: Sequence[Path], are_named: bool, days: float | None) -> None:
    if days is not None:
        check_number("--unused-for", days, 2)  # uses are noted once a day
        if any(folder.name == "downloads" for folder in folders):
            raise UserError("The use of downloads is not noted. Remove them without --unused-for.")
    elif not are_named:
        raise UserError("Say what to remove: keys that python -m ldata.stores lists, or --unused-for DAYS.")
    sources = upkeep.sources_by_input(cache)
    for folder in dict.fromkeys(folders):
        key = folder.name[:_KEY_SHOWN] if folder.name != "downloads" else folder.name
        if not are_named and (lost := upkeep.lost_sources(folder, sources)):
            print(f"{key}: kept, since it may be the only copy of {some(lost, 3)}. To remove from it, name it.")
        else:
            print(f"{key}: freed {decimal(upkeep.remove(folder, days))}")


if __name__ == "__main__":
    sys.exit(main())
