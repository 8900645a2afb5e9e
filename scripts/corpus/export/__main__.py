"""Exports the models that are named, each with the function that its manifest entry gives."""

import pkgutil

from scripts.corpus.steps import for_each_named_model
from scripts.files import whole
from scripts.manifest import Model


def export(model: Model) -> None:
    with whole(model.path) as draft:
        pkgutil.resolve_name(f"{__package__}.{model.export}")(model, draft, **model.arguments)


for_each_named_model(export)
