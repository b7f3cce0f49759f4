"""Opens the HDF5 files of other formats, without letting them lead to any other file."""

from pathlib import Path
from typing import Any

import h5py

from rollpack.common.documents import MAX_DEPTH


def opened(path: Path) -> h5py.File:
    try:
        # Reading needs no lock, and network file systems may have none.
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "locking flag" not in str(error):
            raise
        # This process has the file open already, as a notebook may, and HDF5 then insists on the same locking.
        return h5py.File(path, "r")


def member(group: h5py.Group, name: str) -> Any:
    """A member of a group. If it is missing or a link, this raises ValueError with the rest of a sentence."""
    link = group.get(name, getlink=True)
    if link is None:
        raise ValueError(f"lacks {name}")
    node = group[name] if isinstance(link, h5py.HardLink) else None
    if node is None or (isinstance(node, h5py.Dataset) and (node.is_virtual or node.external)):
        raise ValueError(f"has {name} as a link to other data, which is not followed")
    return node


def tree(group: h5py.Group, name: str, above: tuple[h5py.Group, ...] = ()) -> Any:
    """The array of that name, or a nested dict of the arrays under it. Nothing is read yet."""
    node = member(group, name)
    if not isinstance(node, h5py.Group):
        return node
    if node in above or len(above) > MAX_DEPTH:
        raise ValueError(f"has {name} nested within itself, or more than {MAX_DEPTH} deep")
    return {key: tree(node, key, (*above, node)) for key in node}
