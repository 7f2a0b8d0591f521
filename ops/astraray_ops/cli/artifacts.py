"""Commands for artifacts."""

import click

COMMANDS: list[click.Command] = []
