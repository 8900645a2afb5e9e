from __future__ import annotations

import click


@click.command()
def rules() -> None:
    """List the rules by family. --only and --skip take the name of either."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from onnxopt.rules import catalog

    table = Table("family", "rule", "what it does", box=None, pad_edge=False)
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    for rule in catalog():
        table.add_row(rule.family, rule.name, Text(rule.summary))
    Console().print(table)
