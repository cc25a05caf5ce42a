"""Makes Click's commands from annotated functions.

Typer does this too, but it imports Pydantic, which takes longer than solving a thousand poses.
"""

import inspect
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import click


class Option:
    """Annotates a parameter. Without `names`, the option is named after that."""

    def __init__(
        self,
        *names: str,
        help: str | None = None,
        metavar: str | None = None,
        min: float | None = None,
        max: float | None = None,
    ) -> None:
        self.names = names
        self.help = help
        self.metavar = metavar
        self.min = min
        self.max = max


class Argument(Option):
    """Annotates a parameter that is given by position."""


class _Command(click.Command):
    """Click shows no help for arguments."""

    arguments: list[tuple[str, str]]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.arguments:
            with formatter.section("Arguments"):
                formatter.write_dl(self.arguments)
        super().format_options(ctx, formatter)


def _click_type(kind: Any, declared: Option) -> Any:
    if typing.get_origin(kind) is Literal:
        return click.Choice(typing.get_args(kind))
    if typing.get_origin(kind) is tuple:
        return typing.get_args(kind)
    if kind is Path:
        return click.Path(readable=False, path_type=Path)
    if declared.min is None and declared.max is None:
        return kind
    bounded: Any = click.IntRange if kind is int else click.FloatRange
    return bounded(declared.min, declared.max)


def _as_list(_context: click.Context, _parameter: click.Parameter, values: Any) -> Any:
    return list(values) or None


def _parameter(parameter: inspect.Parameter, kind: Any, declared: Option) -> click.Parameter:
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        (kind,) = set(typing.get_args(kind)) - {type(None)}
    is_list = typing.get_origin(kind) is list
    settings: dict[str, Any] = {
        "type": _click_type(typing.get_args(kind)[0] if is_list else kind, declared),
        "callback": _as_list if is_list else None,
        "metavar": declared.metavar,
        "required": parameter.default is parameter.empty,
    }
    if parameter.default not in (parameter.empty, None):
        settings["default"] = parameter.default
    if isinstance(declared, Argument):
        return click.Argument([parameter.name], nargs=-1 if is_list else 1, **settings)
    name = parameter.name.replace("_", "-")
    names = declared.names or [f"--{name}/--no-{name}" if kind is bool else f"--{name}"]
    if kind is bool:
        settings["is_flag"] = True
    return click.Option(
        [*names, parameter.name],
        help=declared.help,
        multiple=is_list,
        show_default=True,
        **settings,
    )


def command(function: Callable[..., None]) -> click.Command:
    """Each of its parameters is `Annotated` with an `Option` or an `Argument`."""
    text = inspect.getdoc(function) or ""
    # The first sentence, which the list of commands would otherwise cut short.
    summary = f"{text.partition('.')[0]}."
    made = _Command(function.__name__, callback=function, help=text, short_help=summary)
    made.arguments = []
    for parameter in inspect.signature(function).parameters.values():
        kind, declared = typing.get_args(parameter.annotation)
        made.params.append(_parameter(parameter, kind, declared))
        if isinstance(declared, Argument) and declared.help:
            made.arguments.append((parameter.name.upper(), declared.help))
    return made
