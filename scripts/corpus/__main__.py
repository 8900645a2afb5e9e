"""python -m scripts.corpus [NAME ...]"""

import subprocess

import click

from scripts.corpus.build import build
from scripts.manifest import CORPUS, Model, select
from scripts.options import models_argument


@click.command()
@models_argument
def main(models: list[Model]) -> None:
    """Build the corpus in .cache/corpus/, skipping what is already there.

    MODELS are names or groups from models/corpus.toml, "core" for the 15, or "all" (the default).
    """
    models = models or select(["all"])
    failed = []
    for model in models:
        try:
            build(model)
        except subprocess.CalledProcessError:
            failed.append(model.name)
    if failed:
        raise click.ClickException(f"could not build {', '.join(failed)}; the cause is printed above")
    click.echo(f"{len(models)} ready in {CORPUS}")


if __name__ == "__main__":
    main()
