"""The flags that several commands share, and the grouping of flags in --help."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, get_args

import click

from onnxopt.cli import config
from onnxopt.options import Options, TargetName

Flag: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

# The API says what is wrong with a path, so click need not look at it.
PATH = click.Path(path_type=Path, readable=False)


def parse_shape_lists(
    _: click.Context, __: click.Parameter, texts: Sequence[str]
) -> dict[str, list[tuple[int, ...]]]:
    """Every shape that is given for each input, in order."""
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for text in texts:
        name, _colon, sizes = text.rpartition(":")  # The name may hold colons itself.
        parts = sizes.replace("x", ",").split(",") if sizes else []
        if not name or not all(part.strip().isdecimal() for part in parts):
            raise click.BadParameter(f"{text!r} is not of the form NAME:1,3,224,224.")
        shapes.setdefault(name, []).append(tuple(map(int, parts)))
    return shapes


def parse_shapes(
    context: click.Context, flag: click.Parameter, texts: Sequence[str]
) -> dict[str, tuple[int, ...]]:
    """The last shape that is given for each input."""
    return {name: shapes[-1] for name, shapes in parse_shape_lists(context, flag, texts).items()}


def parse_names(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> list[str]:
    return [name for text in texts for name in text.split(",")]


def complete_rule(_: click.Context, __: click.Parameter, start: str) -> list[str]:
    from onnxopt.rules import catalog

    return sorted({name for rule in catalog() for name in (rule.family, rule.name) if name.startswith(start)})


def together(*flags: Flag) -> Flag:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for flag in reversed(flags):
            function = flag(function)
        return function

    return decorate


class Sectioned(click.Command):
    """Prints a heading in --help before each flag that is a key of `headings`."""

    def __init__(self, *arguments: Any, headings: dict[str, str], **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._headings = headings

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        heading = "Options"
        for parameter in self.get_params(ctx):
            heading = self._headings.get(parameter.opts[0], heading)
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)) is not None:
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


inputs = together(
    click.option(
        "--sample",
        "samples",
        type=PATH,
        multiple=True,
        help="Real inputs: a recording, an .npz by input name, an .npy, a test_data_set_N, or a folder.",
    ),
    click.option(
        "--shape",
        "shapes",
        metavar="NAME:1,3,640,640",
        multiple=True,
        callback=parse_shape_lists,
        help="The size to run at. Give an input several to tune for them all. The model stays dynamic.",
    ),
    click.option(
        "--custom-ops",
        type=PATH,
        metavar="LIB",
        multiple=True,
        help="A library of your own ops, to run them.",
    ),
)
threads = click.option(
    "--threads", type=int, metavar="N", help="Threads to measure with.  [default: ONNX Runtime's own]"
)
provider = click.option(
    "--provider",
    metavar="NAME",
    default=Options.provider,
    help="Check and time on this execution provider, such as CUDAExecutionProvider.",
)
target = click.option(
    "--target",
    type=click.Choice(get_args(TargetName)),
    default=Options.target,
    show_default=True,
    help="ort-cpu may use ONNX Runtime's own ops. portable keeps to standard ops, for any runtime.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
common = together(
    as_json,
    click.option("--quiet", "-q", is_flag=True, help="Print nothing but errors."),
    click.option("--verbose", "-v", is_flag=True, help="Log each step, and print the details."),
    click.option(
        "--config",
        type=PATH,
        metavar="FILE",
        is_eager=True,
        expose_value=False,
        callback=config.apply,
        help="Take options from [tool.onnxopt] in this file.  [default: the nearest pyproject.toml]",
    ),
    click.option(
        "--no-config",
        is_flag=True,
        is_eager=True,
        expose_value=False,
        callback=config.refuse,
        help="Take options from no file.",
    ),
)
