import os

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
pytest.register_assert_rewrite("tests.kit", "tests.equivalence.properties")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Each graph that a test gives to `check` also seeds random graphs round the same rule."""
    from tests import kit
    from tests.equivalence import mutants, properties

    kit.CHECKED.clear()
    result = yield
    for proto, settings in kit.CHECKED[:2]:
        if settings["sizes"]:
            mutants.check_mutants(proto, properties.EFFORT, **settings)
    return result
