"""Checks that a dataset's recipe.toml and its copy of the weights are those that made its shards."""

from dataclasses import dataclass, field
from pathlib import Path

from rollpack.dataset.storage import files
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import InputError, MissingExtraError, RefusedError, UntrustedCodeError, abridged, blaming_input
from rollpack.policies import references
from rollpack.policies.formats import format_of_checkpoint
from rollpack.recipes import recipe_file
from rollpack.recipes.policy_files import find_kept_copy, folder_in_dataset
from rollpack.recipes.python_sources import find_kept_code, find_kept_network
from rollpack.recipes.schema import Recipe
from rollpack.recipes.source_keys import PolicyKeys
from rollpack.recipes.user_code import KEPT_IN, missing_from_copy


@dataclass
class Findings:
    """What an audit has found: problems that fail it, and notes that do not."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def audit(folder: Path, dataset: StoredDataset) -> Findings:
    """Compares a dataset's recipes and its copies of policies with its shards. It runs none of the dataset's code."""
    findings = Findings()
    if dataset.provenance.recipe is None:
        return findings
    in_manifest = in_shards = Recipe.recorded(dataset.provenance)
    if dataset.shards:
        in_shards = Recipe.recorded(dataset.shards[0].read_metadata().header.provenance)
    differences = in_shards.identity_differences(in_manifest.without_additions_to(in_shards), "in the shards", "in it")
    if differences:
        findings.problems.append(f"the recipe in {files.MANIFEST} is not the shards' own: {abridged(differences)}")
    _check_recipe_file(folder, in_manifest, findings)
    _check_copy_of_modules(folder, in_manifest, findings)
    for name, source in (in_manifest.all_policies | in_shards.all_policies).items():
        if references.is_kept_in_datasets(str(source.policy)):
            _check_kept_copy(folder, name, source, bool(in_shards.imports or in_manifest.imports), findings)
        elif references.is_code(str(source.policy)):
            _check_kept_code(folder, name, source, findings)
    return findings


def _check_recipe_file(folder: Path, recorded: Recipe, findings: Findings) -> None:
    if not files.inside(folder, files.RECIPE).exists():
        findings.notes.append(f"{files.RECIPE} is missing. {files.CARD} has a copy of it.")
        return
    try:
        in_file = recipe_file.read(folder)
    except InputError as error:
        findings.problems.append(f"{files.RECIPE} cannot be used: {error}")
        return
    differences = recipe_differences(recorded, in_file)
    if differences:
        findings.problems.append(f"{files.RECIPE} would make another dataset: {abridged(differences)}")
    elif _code_and_policies(in_file) != _code_and_policies(recorded):
        findings.notes.append(f"{files.RECIPE} names other imports or policies than the dataset was made with.")


def recipe_differences(recorded: Recipe, in_file: Recipe) -> list[str]:
    """How two recipes differ in their identity and in their budgets."""
    differences = recorded.identity_differences(in_file, "in the dataset", "in it")
    for name, source in recorded.sources.items():
        other = in_file.sources.get(name, source)
        for key in source.budget._fields:
            ours, theirs = getattr(source, key), getattr(other, key)
            if ours != theirs:
                differences.append(f"sources.{name}.{key} ({ours} in the dataset, {theirs} in it)")
    return differences


def _code_and_policies(recipe: Recipe) -> list[str | None]:
    return [*recipe.imports, *(keys.policy for keys in recipe.all_policies.values())]


def _check_copy_of_modules(folder: Path, recipe: Recipe, findings: Findings) -> None:
    missing = missing_from_copy(folder, recipe)
    if missing and files.inside(folder, *KEPT_IN).is_dir():
        findings.problems.append(f"{'/'.join(KEPT_IN)} lacks {abridged(missing)}, or it has been altered")
    elif missing:
        findings.notes.append(f"It has no copy of {abridged(missing)}, so growing it needs the originals.")


def _check_kept_code(folder: Path, name: str, source: PolicyKeys, findings: Findings) -> None:
    parts = folder_in_dataset(source)
    find = find_kept_code if references.scheme_of(str(source.policy)) == "py" else find_kept_network
    if files.inside(folder, *parts).is_dir() and find(folder, source) is None:
        findings.problems.append(f"{'/'.join(parts)} lacks the files of source {name}, or they have been altered")


def _check_kept_copy(folder: Path, name: str, source: PolicyKeys, has_imports: bool, findings: Findings) -> None:
    parts = folder_in_dataset(source)
    place = "/".join(parts)
    if not files.inside(folder, *parts).is_dir():  # A push to the Hub leaves the weights behind.
        findings.notes.append(f"It has no copy of the weights of source {name}, so growing it needs the originals.")
        return
    copy = find_kept_copy(folder, source)
    if copy is None:
        findings.problems.append(f"{place} lacks the weights of source {name}, or they have been altered")
        return
    checkpoint, companions = copy
    try:
        with blaming_input("it does not load"):
            policy_format = format_of_checkpoint(checkpoint.path, checkpoint.content)
            config_sha256 = policy_format.load(checkpoint.path, checkpoint.content, companions, False).config_sha256
    except InputError as error:
        could_not_check = isinstance(error, MissingExtraError | UntrustedCodeError | RefusedError)
        problem = f"{place} is damaged: {error}"
    else:
        if config_sha256 == source.config_sha256:
            return
        could_not_check = False
        problem = f"the settings in {place} are not those that source {name} was collected with"
    # A custom model loads as it did only with the recipe's imports, and those must not run here.
    if could_not_check or has_imports:
        findings.notes.append(f"The weights of source {name} are sound. Their settings could not be checked here.")
    else:
        findings.problems.append(problem)
