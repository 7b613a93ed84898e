"""--help as plain text in sections. typer's own panels take a quarter of a second to import."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperGroup


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        parameters: list[Any] = self.get_params(ctx)
        for parameter in parameters:
            name, text = parameter.get_help_record(ctx)
            if parameter.param_type_name == "argument":  # whose name has its Python type after it
                sections["Arguments"].append((name.split()[0], text))
            else:
                sections[parameter.rich_help_panel or "Options"].append((name, text))
        for title, entries in sections.items():
            with formatter.section(title):
                formatter.write_dl(entries)


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        match args:
            case [name, "--help"] if name in self.commands:  # typer's parser imports pydantic
                print(type(ctx)(self.commands[name], parent=ctx, info_name=name).get_help())
                ctx.exit()
        return super().parse_args(ctx, args)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """List each command with its whole first line, which typer would cut short."""
        lines = [(name, (each.help or "").split("\n")[0]) for name, each in self.commands.items()]
        with formatter.section("Commands"):
            formatter.write_dl(lines)
