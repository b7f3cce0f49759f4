"""Claims a folder for a recording. It may be new, or hold an earlier recording of the same environment."""

from contextlib import ExitStack
from pathlib import Path

from rollpack.common import announcements
from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.spaces import describe
from rollpack.dataset.storage import episode_metadata, files, publishing
from rollpack.dataset.storage.manifest import read_manifest
from rollpack.dataset.storage.opening import find_header
from rollpack.dataset.storage.recording_writer import RecordingWriter
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import InputError, RollpackError, abridged, require
from rollpack.formats.recording.lanes import Position

_OWN_NAMES = {files.SHARDS, files.INDEX, files.CARD, files.MANIFEST}


def open_for_recording(
    folder: Path, header: Header, compression: str, claim: ExitStack
) -> tuple[RecordingWriter, Position]:
    """A writer, and where it goes on from. Other runs are kept out until `claim` is closed."""
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file, and a recording needs a folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Of two runs that start together, at least one sees the other, since each announces itself before it looks.
        announcement = claim.enter_context(announcements.announced(folder, header.identity))
        require(
            not announcements.identities_at_work(folder, apart_from=announcement),
            f"Another run is writing {folder}. Close that, or choose another folder. To store several environments "
            "in one, record their vector environment. If that run was killed, try again in a minute",
        )
        header = _header_to_go_on_with(folder, header)
        announcements.remove_those_of_killed_runs(folder)
        files.inside(folder, files.SHARDS).mkdir(exist_ok=True)
        publishing.remove_abandoned(folder)

        def require_claim() -> None:
            # While this run was suspended, another may have taken it for killed.
            if not announcement.exists():
                raise RollpackError("the folder has been removed, or another run has taken it over")

        writer = RecordingWriter(folder, header, compression, require_claim)
        return writer, _position_after(writer.update_manifest())
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.") from error


def _header_to_go_on_with(folder: Path, header: Header) -> Header:
    manifest = read_manifest(folder)
    earlier = find_header(folder, manifest)
    if earlier is None:
        # A run that was killed as it began has left some of its own files, of which shards/ comes first.
        names = files.visible_names(folder)
        is_barely_begun = files.SHARDS in names and set(names) <= _OWN_NAMES and not files.shard_names(folder)
        require(
            not names or is_barely_begun,
            f"{folder} is not a recording, and is not empty (it has {abridged(names, 3)}). Choose another folder",
        )
        return header
    require(
        earlier.is_recording,
        f"{folder} holds a dataset that was not recorded, so a recording cannot add to it. Choose another folder, "
        "and join the two",
    )
    if not files.shard_names(folder) and not (manifest and manifest.shards):
        return header
    _require_same_environment(folder, earlier, header)
    return earlier


def _require_same_environment(folder: Path, earlier: Header, header: Header) -> None:
    def facts(each: Header) -> dict[str, object]:
        layout, origin = each.layout, each.provenance.to_json()["origin"]
        return {
            "spaces": f"{describe(layout.observation_space)} -> {describe(layout.action_space)}",
            "bounds": layout.spaces_json(),
            "environment": each.provenance.env_name,
            **origin.get("recorded_with", {}),
            "columns": layout.columns_json(),
        }

    theirs, ours = facts(earlier), facts(header)
    for name in ours:
        require(
            theirs.get(name, ours[name]) == ours[name],
            f"{folder} was recorded with the {name} {theirs.get(name)!s:.300}, and this run has {ours[name]!s:.300}. "
            "Choose another folder",
        )
    stated, given = earlier.provenance.origins[0], header.provenance.origins[0]
    require(
        given.authors in ([], stated.authors) and given.license in ("", stated.license),
        f"{folder} was recorded with other authors or another license. Leave those out, or choose another folder",
    )


def _position_after(dataset: StoredDataset) -> Position:
    if not len(dataset.episodes):
        return Position(0, 0)
    last = dataset.episodes[-1]
    metadata = episode_metadata.decode(dataset.shards[last["shard"]].read_episode_metadata(last))
    return Position(int(last["id"]) + 1, metadata[episode_metadata.RUN_STEPS])
