"""Rules from outside the package: finding them, and surviving them."""

import sys
import types

import numpy as np
import pytest

from onnxopt import BadInput
from onnxopt.custom import Stage, op, rule
from onnxopt.rewrite.supervision import Endless
from onnxopt.rules import catalog
from onnxopt.rules.loading import custom_rules
from tests.rewrite.engine import abs_of_neg, drive, driver_for

GRAPH = "(float[2] x) => (float[2] y) { s = Sin(x)  n = Neg(s)  y = Abs(n) }"
SOURCE = """
from onnxopt.custom import op, rule
from onnxopt.rules.cleanup.noops import identity

@rule(op("Sin", "x"))
def {name}(g, x):
    return None
"""


def at_sin(function, name="mine", **settings):
    function.__name__ = name
    return rule(op("Sin", "x", name="node"), **settings)(function)


def test_rules_come_from_objects_modules_names_and_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "named_rules", raising=False)
    (tmp_path / "named_rules.py").write_text(SOURCE.format(name="by_name"))
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "filed.py").write_text(SOURCE.format(name="by_path"))
    module, before = types.ModuleType("held"), list(sys.path)
    module.anything = abs_of_neg
    found = custom_rules([abs_of_neg, module, "named_rules", tmp_path / "more" / "filed.py"])
    assert [each.name for each in found] == ["abs_of_neg", "by_name", "by_path"]
    assert {each.family for each in found} == {"custom"}
    assert sys.path == before
    assert [each.name for each in custom_rules("more/filed.py")] == ["by_path"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", "cannot be loaded: ModuleNotFoundError"),
        ("def broken(:", "cannot be loaded: SyntaxError"),
        ("raise SystemExit(3)", "cannot be loaded: SystemExit"),
        ("from onnxopt.custom import rule\n@rule\ndef bare(g): pass", "needs one or more patterns"),
        ("x = 1", "holds no rules"),
        (SOURCE.format(name="fold_constants"), "name of a built-in rule"),
        (SOURCE.format(name="cleanup"), "name of a built-in rule or family"),
    ],
)
def test_a_file_that_gives_no_usable_rules(tmp_path, source, message):
    (tmp_path / "rules.py").write_text(source)
    with pytest.raises(BadInput, match=message):
        custom_rules([tmp_path / "rules.py"])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["missing.py"], "no file missing.py"),
        (["no_such_module"], "cannot be loaded"),
        ([len], "is no rule"),
        ([at_sin(lambda g: None), at_sin(lambda g: None)], "another of your rules"),
        ([at_sin(lambda g: None, stage=Stage.CONVERT)], "would never run"),
    ],
)
def test_other_bad_rules(given, message):
    with pytest.raises(BadInput, match=message):
        custom_rules(given)


def test_no_driver_holds_a_rule_that_no_stage_would_run():
    with pytest.raises(ValueError, match="standing rule"):
        driver_for(GRAPH, [*catalog(), at_sin(lambda g: None, stage=Stage.CONVERT)])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda g, x, node: 1 / 0, "ZeroDivisionError"),
        (lambda g: None, "unexpected keyword"),
        (lambda g, x, node: sys.exit(1), "sys.exit"),
        (lambda g, x, node: g.op("Cos", x), "returned a Value"),
        (lambda g, x, node: g.replace(np.zeros(2)), "AttributeError"),
        (lambda g, x, node: g.replace(node.outputs[0]), "by itself"),
        (lambda g, x, node: g.replace(g.op("Cast", x, to=7)), "from FLOAT to INT64"),
        (lambda g, x, node: g.replace(g.op("Cos", g.model.value("y"))), "cycle"),
        (lambda g, x, node: g.replace(g.op("Cos", type(x)(name="stray"))), "not in the graph"),
    ],
)
def test_a_faulty_rule_changes_nothing(function, reason):
    after = drive(GRAPH, *custom_rules([at_sin(function), abs_of_neg]))
    assert after.ops == ["Sin", "Abs"]
    assert reason in after.journal.faults["mine"].reason


def test_a_rule_may_write_an_op_of_its_own_domain():
    after = drive(GRAPH, *custom_rules(at_sin(lambda g, x, node: g.replace(g.op("my.Wave", x, turns=2)))))
    assert (after.node("Wave").domain, after.attribute("Wave", "turns")) == ("my", 2)


def hang(g, x, node):
    while True:
        try:
            g.has("Sin")
        except Exception:
            continue


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda g, x, node: g.replace(g.op("Sin", g.op("Neg", g.op("Neg", x)))), "did not come to an end"),
        (hang, "took more than"),
    ],
)
def test_a_rule_without_an_end_is_stopped(function, reason, monkeypatch):
    if function is hang:
        monkeypatch.setattr("onnxopt.rewrite.supervision.MOST_SECONDS", 0.05)
    with pytest.raises(Endless, match=reason) as stop:
        drive(GRAPH, *custom_rules(at_sin(function)))
    assert stop.value.fault.rule == "mine"
