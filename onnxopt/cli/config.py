"""Options from `[tool.onnxopt]` in pyproject.toml. They are the defaults of the flags of those names."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NoReturn

import click

from onnxopt.errors import BadInput, unknown_name
from onnxopt.precision import METRIC_BUDGETS
from onnxopt.text import printable

# The table itself is for `optimize`. These keys say how the model is run, so they serve every command.
_SHARED = ("sample", "shape", "threads", "provider", "custom-ops")
_RUNS_CODE = ("custom-ops", "metric", "rules")
_REFUSED, USED = "onnxopt.config.refused", "onnxopt.config.used"


def refuse(context: click.Context, _: click.Parameter, is_given: bool) -> None:
    """Flags that are given are handled before those that are not, so this comes before `apply`."""
    context.meta[_REFUSED] = is_given


def apply(context: click.Context, _: click.Parameter, given: Path | None) -> None:
    if context.meta.get(_REFUSED) or context.resilient_parsing or (file := given or _nearest()) is None:
        return
    flags = {
        name.removeprefix("--"): option
        for option in context.command.params
        for name in (*option.opts, *option.secondary_opts)
        if isinstance(option, click.Option) and name.startswith("--") and option.expose_value
    }
    try:
        settings = _settings(_table(file, is_required=given is not None), context.command.name or "", flags)
        defaults = {key: _default(flags[key], key, value, file.parent) for key, value in settings.items()}
    except BadInput as error:
        raise click.UsageError(printable(f"In {file}: {error}")) from None
    context.default_map = {
        str(flags[key].name): value if given else _if_harmless(key, value, file)
        for key, value in defaults.items()
    }
    if settings:
        context.meta[USED] = printable(f"From {file}: {', '.join(settings)}")


def _if_harmless(key: str, value: Any, file: Path) -> Any:
    """The default that a merely found file may give. Anyone may have written it, as in a cloned repository.

    A harmful one becomes a function that raises, which click calls only if the flag is not given.
    """
    folder = os.path.realpath(file.parent)
    if key in _RUNS_CODE and value and not (key == "metric" and value in METRIC_BUDGETS):
        harm = "loads code"
    elif key == "report" and not all(Path(os.path.realpath(path)).is_relative_to(folder) for path in value):
        harm = "writes outside that file's folder"
    else:
        return value

    def refuse_default() -> NoReturn:
        raise click.UsageError(
            printable(
                f"In {file}: {key} {harm}, and the file was found, not named. "
                f"If you trust it, pass --config {file}. Otherwise pass --no-config."
            )
        )

    return refuse_default


def _nearest() -> Path | None:
    files = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    return next((Path(os.path.relpath(file)) for file in files if os.access(file, os.R_OK)), None)


def _table(file: Path, *, is_required: bool) -> dict[str, Any]:
    import tomllib

    try:
        text = file.read_text(encoding="utf-8-sig", errors="replace")
        # A fault in a file that says nothing of us is not ours to report.
        table = tomllib.loads(text).get("tool", {}).get("onnxopt") if "onnxopt" in text else None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise BadInput(f"{getattr(error, 'strerror', error)}. Fix that, or pass --no-config.") from None
    if not isinstance(table, dict) and (is_required or table is not None):
        raise BadInput("There is no [tool.onnxopt] table.")
    return table or {}


def _settings(table: dict[str, Any], command: str, flags: dict[str, click.Option]) -> dict[str, Any]:
    commands = ("optimize", "verify", "bench", "diff", "inspect")
    nested = {key: value for key, value in table.items() if key in commands and isinstance(value, dict)}
    general, own = (
        {
            key.replace("_", "-"): value
            for key, value in part.items()
            if part is not table or key not in nested
        }
        for part in (table, nested.get(command, {}))
    )
    if command != "optimize":
        general = {key: value for key, value in general.items() if key in _SHARED and key in flags}
    for key in general | own:
        if key not in flags:
            raise unknown_name(f"option of {command}", key, flags)
    return general | own


def _default(option: click.Option, key: str, value: Any, folder: Path) -> Any:
    """As it would be typed, so that click checks it in the same way. Paths start at the file's folder."""
    if option.is_flag:
        if not isinstance(value, bool):
            raise BadInput(f"{key} takes true or false, not {value!r}.")
        return value != (f"--{key}" in option.secondary_opts)
    items = value if isinstance(value, list) and option.multiple else [value]
    if any(isinstance(item, list | dict | bool) for item in items):
        raise BadInput(
            f"{key} takes what --{key} does{', or a list of that' * option.multiple}, not {value!r}."
        )
    texts = [str(folder / str(item) if isinstance(option.type, click.Path) else item) for item in items]
    return texts if option.multiple else texts[0]
