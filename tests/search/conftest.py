import pytest

from onnxopt.search.int8 import search
from onnxopt.search.int8.costs import Costs


@pytest.fixture
def only(monkeypatch):
    """Make one form the only one that gains."""

    def allow(form):
        monkeypatch.setattr(
            search,
            "estimated_costs",
            lambda found: Costs(
                found, {unit: {form: 1.0} if form in unit.forms else {} for unit in found.units}, 0
            ),
        )

    return allow
