"""The fixpoint, and the journal that bisection and plans rest on."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from onnxopt import BadInput
from onnxopt.rewrite import Declined, Stage, op, rule
from onnxopt.rules import catalog, select
from tests.kit import model, rewrite
from tests.rewrite.engine import abs_of_neg, double_neg, drive, driver_for, finish, ids

PAIRS = (
    "(float[2] x) => (float[2] y) { a = Neg(x)  b = Abs(a)  c = Neg(b)  d = Neg(c)  e = Neg(d)  y = Abs(e) }"
)
ALL = ["abs_of_neg@b", "double_neg@d", "abs_of_neg@y"]


def test_ids_name_the_rule_and_the_place():
    after = drive(PAIRS, abs_of_neg, double_neg)
    first = after.journal.rewrites[0]
    assert ids(after) == ALL
    assert ([node.op for node in first.removed], [node.name for node in first.added]) == (
        ["Neg", "Abs"],
        ["a+b"],
    )


def test_a_second_rewrite_at_one_place_has_an_id_of_its_own():
    @rule(op("Sum", name="node"))
    def shorten(g, node):
        return g.replace(g.op("Sum", *node.inputs[1:], like=node)) if len(node.inputs) > 1 else None

    assert ids(drive("(float x) => (float y) { y = Sum(x, x, x) }", shorten)) == ["shorten@y", "shorten@y#2"]


@pytest.mark.parametrize("limit", range(4))
def test_each_prefix_of_the_journal_is_a_valid_model(limit):
    assert ids(drive(PAIRS, abs_of_neg, double_neg, limit=limit)) == ALL[:limit]


@pytest.mark.parametrize(("denied", "left"), [("abs_of_neg@b", ALL[1:]), ("abs_of_neg", ALL[1:2])])
def test_denying_one_leaves_the_other_ids_as_they_were(denied, left):
    assert ids(drive(PAIRS, abs_of_neg, double_neg, denied={denied})) == left


def test_an_inspector_may_stop_a_patch():
    after = drive(
        PAIRS, abs_of_neg, double_neg, inspector=lambda site, _: Declined("no") if site.place == "b" else None
    )
    assert (ids(after), after.reasons) == (ALL[1:], "no")


def test_a_refusal_is_withdrawn_when_the_rule_fires_later():
    @rule(op("Max", "x", op("Abs", "x", shared=True, name="size")))
    def below_its_size(g, x, size):
        return g.replace(size.outputs[0])

    after = drive(
        "(float x) => (float y) { n = Neg(x)  a = Abs(n)  y = Max(n, a) }", abs_of_neg, below_its_size
    )
    assert (after.ops, after.reasons) == (["Abs"], "")


def test_a_choice_is_put_to_the_chooser_on_every_run():
    @rule(op("Relu", "x"), stage=Stage.CHOICE, variants=["Abs", "Exp"])
    def pick(g, x, variant):
        return g.replace(g.op(variant, x))

    driver = driver_for("(float x) => (float y) { r = Relu(x)  y = Relu(r) }", [pick])
    driver.run(Stage.CHOICE)
    driver.run(Stage.CHOICE, choose=lambda site: {"y": "Exp"}.get(site.place))
    assert finish(driver).ops == ["Relu", "Exp"]


def test_rules_that_undo_each_other_are_stopped_and_reported():
    swap = rule(op({"Sin", "Cos"}, "x", name="node"))(
        lambda g, x, node: g.replace(g.op("Cos" if node.op_type == "Sin" else "Sin", x))
    )
    after = drive("(float x) => (float y) { y = Sin(x) }", swap)
    assert [fault.reason for fault in after.journal.faults.values()] == [
        "the rewrites did not come to an end"
    ]


def test_a_large_function_has_room_for_its_rewrites():
    chain = " ".join(f"v{n + 1} = Identity(v{n})" for n in range(300))
    text = f"""(float x) => (float y) {{ y = local.f(x) }}
        <domain: "local", opset_import: ["": 17]> f (v0) => (out) {{ {chain} out = Sin(v300) }}"""
    assert rewrite(model(text, domains={"local": 1})).ops == ["Sin"]


def test_a_change_can_travel_up_a_long_chain():
    @rule(op("Sin", "x", name="node"))
    def follow(g, x, node):
        return g.replace(g.op("Cos", x)) if node.successors()[0].op_type == "Cos" else None

    chain = " ".join(f"v{n + 1} = Sin(v{n})" for n in range(100))
    after = drive(f"(float v0) => (float y) {{ {chain} y = Cos(v100) }}", follow)
    assert set(after.ops) == {"Cos"} and not after.journal.faults


def test_a_rule_is_not_asked_again_until_the_graph_changes():
    asked = []
    watch = rule(op("Abs"))(lambda _: asked.append(1))
    driver = driver_for("(float x) => (float y) { n = Neg(x)  y = Abs(n) }", [watch])
    driver.run(Stage.SIMPLIFY)
    driver.run_rules([watch, double_neg])
    assert len(asked) == 1
    driver.run_rules([watch, abs_of_neg])
    assert len(asked) > 1


def test_dims_that_a_patch_reveals_reach_its_readers():
    text = (
        "(float[6] x) => (float[?,?] y) { s = Abs(two)  r = Reshape(x, s)  e = Exp(r)  y = Reshape(e, two) }"
    )
    after = rewrite(model(text, two=[2, 3]), only=["fold_constants", "same_dims"])
    assert after.ops == ["Reshape", "Exp"]


def test_only_and_skip_take_rules_and_families():
    chosen = select(catalog(), ["cleanup", "fold_pad_into_conv"], ["identity"])
    assert {each.family for each in chosen} == {"cleanup", "fusion"}
    assert [each.name for each in chosen if each.family == "fusion" or each.name == "identity"] == [
        "fold_pad_into_conv"
    ]
    with pytest.raises(BadInput, match="Did you mean 'fold_constants'"):
        select(catalog(), [], ["fold_constant"])


def test_no_two_rules_or_families_share_a_name():
    names = [each.name for each in catalog()] + list({each.family for each in catalog()})
    assert len(names) == len(set(names))


def test_the_same_bytes_and_ids_under_any_hash_seed(tmp_path):
    script = """
import sys
import onnxopt
report = onnxopt.optimize("models/demo.onnx", sys.argv[1], verify=False, tune=0).report
print(*(rewrite.id for rewrite in report.rewrites))
"""
    printed = [
        subprocess.check_output(
            [sys.executable, "-c", script, tmp_path / seed],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "PYTHONHASHSEED": seed},
        )
        for seed in "12"
    ]
    assert printed[0] == printed[1] and b"@" in printed[0]
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()
