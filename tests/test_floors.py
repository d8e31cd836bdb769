import tomllib

from packaging.requirements import Requirement

from tests.floors import PYPROJECT, floors


def test_make_test_oldest_pins_every_dependency_that_users_install():
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    needed = [Requirement(line) for lines in (project["dependencies"], *extras) for line in lines]
    lowest = {r.name: [s.version for s in r.specifier if s.operator == ">="] for r in needed}
    assert lowest == {name: [version] for name, version in floors().items()}
