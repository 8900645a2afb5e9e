"""python -m scripts.corpus [NAME ...]"""

import click

from scripts.corpus.build import build
from scripts.manifest import CORPUS, Model, select
from scripts.options import models_argument


@click.command()
@models_argument
def main(models: list[Model]) -> None:
    """Build the corpus in .cache/corpus/, skipping what is already there.

    MODELS are names or groups from the manifests in models/, "core", "corpus", "zoo" or "all" (the default).
    """
    models = models or select(["all"])
    if failed := build(models):
        raise click.ClickException(f"could not build {', '.join(failed)}; the cause is printed above")
    click.echo(f"{len(models)} ready in {CORPUS}")


if __name__ == "__main__":
    main()
