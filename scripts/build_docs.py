"""Write the files that follow from the source: the page of rules, and the schema of the JSON report."""

from __future__ import annotations

import json
import re
from pathlib import Path

from onnxopt import Report, list_rules
from onnxopt.report.document import json_schema

ROOT = Path(__file__).parent.parent
STAGES = {
    "simplify": "always",
    "restructure": "always, once the graph is simple",
    "runtime": "for the target ort-cpu",
    "choice": "for ort-cpu, where the tuner measures a gain",
    "convert": "when `--precision` asks for it",
    "fuse": "for ort-cpu, after the choices",
    "schedule": "for ort-cpu, where the whole model measures a gain",
    "finish": "for ort-cpu, after every other rule",
}
INTRODUCTION = """\
# Rules

<!-- `make docs` writes this page from the rules' docstrings. -->

`--only` and `--skip` take the name of a rule or of a family, and `onnxopt rules` lists both.

```sh
onnxopt optimize models/demo.onnx folded.onnx --only cleanup --only fusion --tune 0
```
"""


def escaped(text: str) -> str:
    """An equation's signs must not turn into emphasis, links or tags. Code spans stay as they are."""
    return re.sub(
        r"`[^`]*`|([*<|~]|(?<=\])\()", lambda found: f"\\{found[1]}" if found[1] else found[0], text
    )


def rules_page() -> str:
    rules = list_rules()
    families = {rule.family: [each for each in rules if each.family == rule.family] for rule in rules}
    blocks = [INTRODUCTION + "\nFamilies: " + ", ".join(f"[{name}](#{name})" for name in families) + "."]
    for family, members in families.items():
        blocks.append(f"## {family}")
        for rule in members:
            blocks += [f"### `{rule.name}`", escaped(rule.doc), f"*Applied {STAGES[rule.stage]}.*"]
    return "\n\n".join(blocks) + "\n"


def generated() -> dict[Path, str]:
    return {
        ROOT / "docs/rules.md": rules_page(),
        ROOT / "onnxopt/report/schema.json": json.dumps(json_schema(Report), indent=1) + "\n",
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
