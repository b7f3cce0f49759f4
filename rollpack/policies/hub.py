"""A policy on the Hugging Face Hub. Only the files that are asked for are downloaded."""

from pathlib import Path

from rollpack import hub


class HubStore:
    checkpoint: str | None = None
    policy_index: int | None = None

    def __init__(self, reference: str, revision: str | None) -> None:
        """`revision`, a recipe's pin, wins over one in the reference."""
        self.name, self._client = reference, hub.client()
        self._repository, _, named = hub.parse(reference)
        self.revision: str | None = revision or named
        self._files: list[str] | None = None

    def files(self) -> list[str]:
        if self._files is None:
            with hub.explained(self.name):
                try:
                    # Unlike list_repo_files, this does not retry for half a minute where there is no network.
                    listed = self._client.model_info(self._repository, revision=self.revision, timeout=30).siblings
                    self._files = sorted(each.rfilename for each in listed)
                except Exception as error:
                    # Offline, the cache is all that there is to choose from.
                    self._files = [] if hub.is_refusal(error) else self._cached_files()
                    if not self._files:
                        raise
        return self._files

    def _cached_files(self) -> list[str]:
        cache = Path(self._client.constants.HF_HUB_CACHE, "--".join(["models", *self._repository.split("/")]))
        branch = cache / "refs" / str(self.revision)
        snapshot = cache / "snapshots" / (branch.read_text().strip() if branch.is_file() else str(self.revision))
        if snapshot.is_dir():
            self.revision = snapshot.name
        return sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())

    def fetch(self, file: str) -> Path:
        with hub.explained(self.name):
            path = Path(self._client.hf_hub_download(self._repository, file, revision=self.revision))
        # From here on the commit, so that a push in the meantime cannot mix two versions.
        self.revision = path.parents[file.count("/")].name
        return path
