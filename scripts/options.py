"""Command-line parsing that the scripts share."""

import click

from scripts.manifest import Model, select


def _parse_models(
    _context: click.Context, _parameter: click.Parameter, words: tuple[str, ...]
) -> list[Model]:
    try:
        return select(words)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


# Any number of model or group names, handed to the command as a list of models.
models_argument = click.argument("models", nargs=-1, callback=_parse_models)
