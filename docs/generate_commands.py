"""Write commands.md from the command line's own help. `make docs` runs this."""

from pathlib import Path

import click

from pipeline.cli import cli

PAGE = Path(__file__).with_name("commands.md")
INTRODUCTION = """\
# Commands

This is what `--help` prints for each command. `make docs` generates the page:
edit `pipeline/cli/`, not this file.
"""


def page() -> str:
    """The text of commands.md."""
    root = cli.context_class(cli, info_name="pipeline", terminal_width=100, **cli.context_settings)
    commands = [(name, cli.commands[name]) for name in cli.list_commands(root)]
    contexts = [root, *(click.Context(c, root, name) for name, c in commands if not c.hidden)]
    sections = (f"## {c.command_path}\n\n```text\n{c.get_help()}\n```\n" for c in contexts)
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
