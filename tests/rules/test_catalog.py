import importlib
import pkgutil

from onnxopt import rules
from onnxopt.rewrite import Rule


def test_every_rule_has_a_place_in_the_order():
    names = [module.name for module in pkgutil.walk_packages(rules.__path__, "onnxopt.rules.")]
    items = (item for name in names for item in vars(importlib.import_module(name)).values())
    assert {item for item in items if isinstance(item, Rule)} == set(rules.catalog())
