import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]


def test_each_lower_bound_is_the_version_that_the_oldest_run_uses():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        text
        for name, texts in project["optional-dependencies"].items()
        if name not in ("test", "dev")
        for text in texts
    ]
    bounds = {each.name: str(each.specifier) for each in map(Requirement, [*project["dependencies"], *extras])}
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints-oldest.txt").read_text(), re.MULTILINE))
    assert {name: Version(bound.removeprefix(">=")) for name, bound in bounds.items()} == {
        name: Version(pins[name]) for name in bounds
    }
