"""Exports one model with the function that its manifest entry names."""

import pkgutil
import sys

from scripts.files import whole
from scripts.manifest import models

model = models()[sys.argv[1]]
with whole(model.path) as draft:
    pkgutil.resolve_name(f"{__package__}.{model.export}")(model, draft)
