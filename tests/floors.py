"""Print pip constraints that pin each dependency to the oldest version that pyproject.toml allows.

`make test-oldest` installs with them.
"""

import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"


def floors():
    """The oldest allowed version of each dependency that has one, by the package's name."""
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    matches = [re.match(r"([\w.-]+).*>=([\w.]+)", line) for group in groups for line in group]
    return {match[1]: match[2] for match in matches if match}


if __name__ == "__main__":
    for name, version in floors().items():
        print(f"{name}=={version}")
