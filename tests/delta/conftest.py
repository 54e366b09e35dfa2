import importlib
from types import ModuleType

import pytest

from tests.support.delta import DeltaDb


@pytest.fixture
def engine():
    """Of the source."""
    return "sqlite"


@pytest.fixture
def warehouse(tmp_path):
    return DeltaDb(tmp_path)


def pytest_pycollect_makemodule(module_path, parent):
    return Conformance.from_parent(parent, path=module_path) if module_path.name == "test_conformance.py" else None


class Conformance(pytest.Module):
    """Collects the conformance suite here too, where it gets the fixtures above."""

    def collect(self):
        yield from super().collect()
        for file in sorted(self.obj.SUITE.glob("test_*.py")):
            yield Copy.from_parent(self, path=self.path, name=file.stem, nodeid=f"{self.nodeid}::{file.stem}")


class Copy(pytest.Module):
    def _getobj(self):
        """A module of its own, since pytest takes each module's fixtures only once."""
        module = ModuleType(self.name)
        vars(module).update(vars(importlib.import_module(f"tests.conformance.{self.name}")))
        return module

    def collect(self):
        for item in super().collect():
            for lack, names in self.parent.obj.LACKS.items():
                if item.name in names or item.originalname in names:
                    item.add_marker(pytest.mark.skip(reason=f"Delta lacks {lack}"))
            yield item
