"""Results go to standard output, and progress to standard error."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click
import msgspec

from astraray import values
from astraray.progress import Progress, Step

_LOG_EVERY = 2


def print_json(value: Any) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def print_value(value: Any, as_json: bool) -> None:
    if isinstance(value, bytes) and not as_json:
        click.echo(value, nl=False)
    elif isinstance(value, str) and not as_json:
        click.echo(value.encode(), nl=not value.endswith("\n"))
    else:
        click.echo(values.to_json(value).encode())


def print_table(headings: str, rows: Iterable[Sequence[object]]) -> None:
    """Nothing is cut or wrapped, so that it can be searched."""
    cells = [headings.split(), *([one_line(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def one_line(text: str) -> str:
    """An app's words must not steer the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


@contextlib.contextmanager
def stages() -> Iterator[Progress]:
    """On a terminal each stage has one line that changes. In a log, each piece of news has a line."""
    if not sys.stderr.isatty():
        yield _Log()
        return
    from rich import console, progress, table

    columns = (
        progress.SpinnerColumn(finished_text="·"),
        progress.TextColumn("{task.description:<8}", style="bold", markup=False),
        progress.TextColumn("{task.fields[message]}", markup=False, table_column=table.Column(overflow="fold")),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False) as display:
        lines: dict[str, progress.TaskID] = {}

        def rest() -> None:
            for task in display.tasks:
                task.finished_time = task.elapsed if task.finished_time is None else task.finished_time
                display.stop_task(task.id) if task.stop_time is None else None

        def show(step: Step) -> None:
            if step.stage not in lines:
                rest()
                lines[step.stage] = display.add_task(step.stage, total=None, message="")
            task = display.tasks[list(lines).index(step.stage)]
            task.total, task.completed = step.total or None, step.done
            display.update(task.id, message=one_line(step.message))

        try:
            yield show
        finally:
            rest()


@contextlib.contextmanager
def bar() -> Iterator[Progress]:
    """A progress bar, for `map`."""
    if not sys.stderr.isatty():
        yield _Log()
        return
    from rich import console, progress

    columns = progress.BarColumn(), progress.TextColumn("{task.description}"), progress.TimeRemainingColumn()
    screen = console.Console(stderr=True, soft_wrap=True)  # a result stays one line
    with progress.Progress(*columns, console=screen, redirect_stdout=sys.stdout.isatty()) as display:
        task = display.add_task("", total=None)
        yield lambda step: display.update(task, description=step.message, completed=step.done, total=step.total or None)


class _Log:
    def __init__(self) -> None:
        self._last: dict[str, Step] = {}
        self._when = 0.0

    def __call__(self, step: Step) -> None:
        last, counting = self._last.get(step.stage), step.done > 0 and step.done != step.total
        if step == last or (last and last.done and counting and time.monotonic() < self._when + _LOG_EVERY):
            return
        self._last[step.stage], self._when = step, time.monotonic()
        share = f" ({100 * step.done // step.total} %)" if step.total else ""
        click.echo(f"{step.stage}: {one_line(step.message)}{share}", err=True)
