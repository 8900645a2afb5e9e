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
    known = set(properties.FIRED)
    result = yield
    for index, (proto, rules, settings) in enumerate(kit.CHECKED):
        if settings["sizes"]:
            mutants.check_mutants(
                proto, properties.EFFORT * (index < 2 * properties.EFFORT), rules, **settings
            )
    item.user_properties.append(("fired", sorted(properties.FIRED - known)))
    return result


def pytest_addoption(parser):
    parser.addoption("--every-rule", action="store_true", help="Fail if a rule fires on no generated graph.")


def pytest_sessionfinish(session):
    from onnxopt.rules import catalog

    terminal = session.config.pluginmanager.get_plugin("terminalreporter")
    if not session.config.getoption("--every-rule") or hasattr(session.config, "workerinput"):
        return
    reports = terminal.stats.get("passed", ())
    fired = {rule for report in reports for rule in dict(report.user_properties).get("fired", ())}
    idle = [rule.name for rule in catalog() if rule.name not in fired]
    terminal.write_line(
        f"\nRules that fired on generated graphs: {len(catalog()) - len(idle)} of {len(catalog())}"
    )
    if idle:
        terminal.write_line(f"These did not: {', '.join(idle)}", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
