"""Prints pip constraints that hold each dependency to the oldest version that pyproject.toml allows."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
# Without arguments it covers the light extras. The others clash with each other, so name them one at a time.
extras = [project["optional-dependencies"][name] for name in sys.argv[1:] or ("hub", "arrow", "slurm", "video")]
for requirement in [*project["dependencies"], *(requirement for group in extras for requirement in group)]:
    floor = re.fullmatch(r"([\w-]+)>=([\d.]+)", requirement)
    if floor:
        print(f"{floor[1]}=={floor[2]}")
