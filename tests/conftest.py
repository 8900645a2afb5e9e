import pytest

pytest.register_assert_rewrite("tests.kit", "tests.equivalence.properties")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Each graph that a test gives to `check` also seeds random graphs round the same rule."""
    from tests import kit
    from tests.equivalence import mutants, properties

    kit.CHECKED.clear()
    result = yield
    for proto, settings in kit.CHECKED[:2]:
        mutants.check_mutants(proto, properties.EFFORT, **settings)
    return result
