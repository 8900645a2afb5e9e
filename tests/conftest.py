import os

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Parallel workers inherit a width from readline, which would wrap what the commands print.
os.environ.pop("COLUMNS", None)
pytest.register_assert_rewrite("tests.kit", "tests.equivalence.properties")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Each graph that a test gives to `check` also seeds random graphs round the same rule."""
    from tests import kit
    from tests.equivalence import mutants, properties

    kit.CHECKED.clear()
    properties.FIRED.clear()
    result = yield
    for proto, settings in kit.CHECKED[:2]:
        if settings["sizes"]:
            mutants.check_mutants(proto, properties.EFFORT, **settings)
    item.user_properties.append(("fired", sorted(properties.FIRED)))
    return result


def pytest_terminal_summary(terminalreporter):
    from onnxopt.rules import catalog

    reports = terminalreporter.stats.get("passed", ())
    fired = {rule for report in reports for rule in dict(report.user_properties).get("fired", ())}
    idle = [rule.name for rule in catalog() if rule.name not in fired]
    if len(idle) < len(fired):
        terminalreporter.write_line(
            f"Rules that fired on generated graphs: {len(catalog()) - len(idle)} of {len(catalog())}"
        )
        terminalreporter.write_line(f"Rules that did not: {', '.join(idle) or 'none'}")
