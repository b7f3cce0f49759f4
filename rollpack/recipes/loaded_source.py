"""What loading a source's policy takes, and what it gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollpack.common.device import CPU, Device
from rollpack.policies.base import Policy
from rollpack.recipes.policy_files import KeptFiles
from rollpack.recipes.schema import Source


@dataclass(frozen=True)
class PolicyAccess:
    """What loading a policy may use beyond the recipe. All of it comes from the caller, and never from a file."""

    datasets: tuple[Path, ...] = ()  # These folders may keep a copy of the weights.
    trust: bool = False  # If true, code in a policy's files may run.
    policy_object: Any = None  # A policy called "object:NAME" stands for this.
    device: Callable[[], Device] = lambda: CPU  # It gives where networks will run, and starts that if need be.


@dataclass(frozen=True)
class LoadedSource:
    source: Source  # Its pins are filled in.
    policy: Policy
    files_to_keep: KeptFiles = field(default_factory=dict)
    uses_the_device: bool = False  # The policy has turned out to be a network that a GPU can run.
