"""How --help lists a switch: as the one flag that changes its default, with no type beside it."""

from copy import copy
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption


class PlainCommand(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        TyperCommand.format_help(_as_listed(self, ctx), ctx, formatter)


class PlainGroup(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        TyperGroup.format_help(_as_listed(self, ctx), ctx, formatter)


def _as_listed(command: Any, context: Any) -> Any:
    """A copy, so that the command itself still accepts both spellings of a switch."""
    listed = copy(command)
    listed.params = [copy(parameter) for parameter in command.get_params(context)]
    listed.add_help_option = False  # it is among those parameters
    for parameter in listed.params:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            if parameter.default is True:
                parameter.opts = parameter.secondary_opts
            parameter.secondary_opts = []
            parameter.metavar = ""
            parameter.show_default = False
    return listed
