"""An experiment on the Hugging Face Hub. Only the files that are asked for are downloaded."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollpack.errors import InputError, RollpackError, import_extra, one_line
from rollpack.policies.sample_factory import experiment

_REFERENCE = re.compile(r"hf:(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?")


class HubExperiment:
    def __init__(self, reference: str, revision: str | None) -> None:
        """`revision`, a recipe's pin, wins over one in the reference."""
        match = _REFERENCE.fullmatch(reference)
        if match is None:
            raise InputError(f"{reference} is not of the form hf:OWNER/REPO or hf:OWNER/REPO@REVISION.")
        self._hub = import_extra("huggingface_hub", "hub", "A policy from the Hub")
        self._hub.utils.disable_progress_bars()
        self.name, self._repository = reference, match[1]
        self.revision: str | None = revision or match[2] or "main"
        self.config = self._fetch_config()
        # From here on the commit, so that a push in the meantime cannot mix two versions.
        self.revision = self.config.parent.name

    def _fetch_config(self) -> Path:
        errors = self._hub.errors
        with self._explained():
            unreachable = None
            for name in experiment.CONFIG_NAMES:
                try:
                    return self._download(name)
                except errors.LocalEntryNotFoundError as error:
                    unreachable = error
                except errors.EntryNotFoundError:
                    continue
            raise unreachable or InputError(f"{self.name} has no config.json or cfg.json: it is not an experiment.")

    def checkpoints(self) -> list[str]:
        with self._explained():
            try:
                files = self._hub.list_repo_files(self._repository, revision=self.revision)
            except Exception:
                # Offline, the cache is all that there is to choose from.
                if cached := experiment.checkpoint_files(self.config.parent):
                    return cached
                raise
        return sorted(file for file in files if file.endswith(experiment.SUFFIXES))

    def fetch(self, checkpoint: str) -> Path:
        with self._explained():
            return self._download(checkpoint)

    def _download(self, name: str) -> Path:
        return Path(self._hub.hf_hub_download(self._repository, name, revision=self.revision))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        errors = self._hub.errors
        try:
            yield
        except InputError:
            raise
        except errors.GatedRepoError as error:
            raise InputError(f"{self.name} is gated. Ask for access on its page, then run `hf auth login`.") from error
        except errors.RepositoryNotFoundError as error:
            raise InputError(
                f"{self.name} does not exist, or is private. Check the name, or run `hf auth login`."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise InputError(f"{self._repository} has no revision {self.revision}.") from error
        except errors.HFValidationError as error:
            raise InputError(f"{self.name} is not a valid repository name.") from error
        except Exception as error:
            raise RollpackError(
                f"The Hub cannot be reached, and {self.name} is not in the cache ({one_line(error.__cause__ or error):.160}). "
                "Check the network and HF_HUB_OFFLINE."
            ) from error
