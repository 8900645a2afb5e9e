"""The driver with toy rules, so that these tests do not depend on the catalog."""

import onnx

from onnxopt.graph.io.load import load
from onnxopt.graph.io.serialize import serialize
from onnxopt.graph.io.source import Source
from onnxopt.options import Options
from onnxopt.rewrite import op, rule
from onnxopt.rewrite.builder import Context
from onnxopt.rewrite.driver import Driver
from tests.kit import RUNTIME, Rewritten, model


@rule(op("Neg", op("Neg", "x")))
def double_neg(g, x):
    return g.replace(x)


@rule(op("Abs", op("Neg", "x"), name="node"))
def abs_of_neg(g, x, node):
    return g.replace(g.op("Abs", x, like=node))


def driver_for(text, rules, *, keep=(), parts=None, **settings):
    proto = text if isinstance(text, onnx.ModelProto) else model(text, **(parts or {}))
    context = Context(load(Source(proto), keep=keep), Options(target="portable"), RUNTIME.evaluate)
    return Driver(context, rules, **settings)


def finish(driver):
    proto = serialize(driver.model)
    onnx.checker.check_model(proto, full_check=True)
    return Rewritten(proto, driver.journal)


def drive(text, *rules, **settings):
    driver = driver_for(text, rules, **settings)
    driver.run_rules(rules)
    return finish(driver)


def ids(after):
    return [rewrite.id for rewrite in after.journal.rewrites]
