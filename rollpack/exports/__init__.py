"""Other people's formats. Each is a module with `write(catalog, path, name)`, and appears whole or not at all."""

import importlib
from pathlib import Path

from rollpack.dataset import files
from rollpack.dataset.inventory import open_catalog, suite_members
from rollpack.errors import require

# With the name that a suite's task gets under the output folder.
FORMATS = {"minari": "{}-v0", "d4rl": "{}.hdf5", "jat": "{}", "rlds": "{}"}


def export(folder: Path, format_name: str, target: Path) -> None:
    require(format_name in FORMATS, f"--to takes one of {', '.join(FORMATS)}, not {format_name}")
    require(
        not target.exists() or (target.is_dir() and not any(target.iterdir())),
        f"{target} exists. Remove it, or choose another",
    )
    module, members = importlib.import_module(f"{__name__}.{format_name}"), suite_members(folder)
    one_file = not members and Path(FORMATS[format_name]).suffix
    require(not (one_file and target.is_dir()), f"{target} is a folder, and this export is a file. Give -o its name")
    catalogs = {member: open_catalog(member) for member in members or [folder]}
    for member, catalog in catalogs.items():
        # No other format can say so.
        require(catalog.complete, f"{member} is unfinished. Finish it, or collect again with a budget that it has met")
    own_name = module.name_of(target) if hasattr(module, "name_of") else target.name
    names = {member: f"{own_name}/{FORMATS[format_name].format(member.name)}" for member in members} or {
        folder: own_name
    }
    if hasattr(module, "check"):
        for member, catalog in catalogs.items():
            module.check(catalog, names[member])
    with files.appearing_whole(target) as temporary:
        if not members:
            module.write(catalogs[folder], temporary, own_name)
        elif hasattr(module, "write_suite"):
            module.write_suite({member.name: catalog for member, catalog in catalogs.items()}, temporary)
        else:
            temporary.mkdir()
            for member, catalog in catalogs.items():
                module.write(catalog, temporary / names[member].rpartition("/")[2], names[member])
