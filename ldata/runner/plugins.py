"""Finds the configs of installed packages, so that `+data=NAME` can choose a recipe that ldata does not ship.

A package either has an entry point in the group "ldata.recipes", or a `SearchPathPlugin` of Hydra's own.
"""

from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin

from ldata.common.errors import warn

ENTRY_POINT_GROUP = "ldata.recipes"
PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the configs inside the package; a checkout keeps them beside it.
CONFIG_DIR = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"


class EntryPointConfigs(SearchPathPlugin):
    """Adds the folder `configs` of each package that an entry point names."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if str(CONFIG_DIR) not in [element.path for element in search_path.get_path()]:
            return  # it is the search path of another Hydra application, which has imported ldata
        for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
            package = _folder_of_package(entry.module)
            if package and (package / "configs").is_dir():
                search_path.append(f"{ENTRY_POINT_GROUP}: {entry.name}", f"file://{package / 'configs'}")
            else:
                warn(
                    f"The plug-in {entry.name} is left out, as {entry.module} is no package with a folder 'configs'. "
                    f"Correct its entry point in the group {ENTRY_POINT_GROUP}, or uninstall it."
                )


Plugins.instance().register(EntryPointConfigs)


def installed_config_folders() -> list[Path]:
    """Returns ldata's config folder, and then those of the installed packages, in the order that Hydra looks in."""
    folders = []
    for element in create_config_search_path(str(CONFIG_DIR)).get_path():
        scheme, _, place = element.path.rpartition("://")
        if element.provider == "hydra" or scheme not in ("", "file", "pkg"):
            continue
        folder = _folder_of_package(place.replace("/", ".")) if scheme == "pkg" else Path(place)
        if folder is not None and folder.is_dir():
            folders.append(folder)
    return folders


def _folder_of_package(name: str) -> Path | None:
    """Returns the folder of an installed package, or None if there is no such package.

    It does not import the package, which may bring in torch: `--help` need not wait for that.
    """
    top_level, *subpackages = name.split(".")
    spec = find_spec(top_level)
    if spec is None or spec.submodule_search_locations is None:
        return None
    for location in spec.submodule_search_locations:
        folder = Path(location, *subpackages)
        if folder.is_dir():
            return folder
    return None
