"""Commands that send requests."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import click

from astraray.errors import AstraRayError, InvalidInput
from astraray_ops.cli import options

_ONE_CALL_SUBSET = 16


def _value(data: str | None) -> Any:
    from astraray.values import from_json

    try:
        return None if data is None else from_json(os.fsencode(data))
    except InvalidInput as error:
        raise InvalidInput(f"--data is {error}. A string needs its own quotes: --data '\"text\"'") from None


@click.command()
@click.argument("folder", metavar="DIR", type=options.PATH)
@click.argument("files", metavar="[FILE]...", nargs=-1, type=options.FILE)
@options.data
@click.option("--nodes", type=click.IntRange(1, 64), metavar="N", help="Default: as many as the app needs, up to 8.")
@options.cpus
@options.memory
@options.gpus
@options.as_json
def run(
    folder: Path,
    files: tuple[Path, ...],
    data: str | None,
    nodes: int | None,
    cpus: float | None,
    memory: int | None,
    gpus: int | None,
    as_json: bool,
) -> int:
    """Try an app on a throw-away fleet.

    It is called with the --data, and with each file as bytes. With neither, it is called once with null.

    Example: astraray run examples/ocr examples/ocr/pages/*.png
    """
    import asyncio

    import uvloop

    from astraray.manifest import Resources
    from astraray_agent.hardware import detect
    from astraray_ops.cli.output import print_value, stages
    from astraray_ops.map_files import read_file
    from astraray_ops.throwaway import running_app

    inputs = [("--data", _value(data))] if data is not None or not files else []
    inputs += [(str(file), read_file(file)) for file in files]
    machine = detect()
    size = Resources(cpus or machine.cpus, memory or machine.memory, gpus or 0)

    async def call_all() -> int:
        async with contextlib.AsyncExitStack() as stack:
            with stages() as progress:
                app = await stack.enter_async_context(running_app(folder, nodes, size, progress))
            results = {result.key: result async for result in app.map([value for _, value in inputs], priority="live")}
        for at, (name, _) in enumerate(inputs):
            if results[at].error:
                click.echo(f"error: {f'{name}: ' * (len(inputs) > 1)}{results[at].error}", err=True)
                continue
            if len(inputs) > 1 and not as_json:
                click.echo(f"{chr(10) * (at > 0)}==> {click.format_filename(name)} <==")
            print_value(results[at].value, as_json)
        return int(any(result.error for result in results.values()))

    loop = uvloop.new_event_loop()
    work = loop.create_task(call_all())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.add_signal_handler(number, lambda: work.cancelling() or work.cancel())
    try:
        return loop.run_until_complete(work)
    except asyncio.CancelledError:
        raise click.Abort from None


@click.command()
@options.app
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path))
@options.data
@options.deadline
@click.option("--request-id", metavar="ID", help="Default: a random one.")
@click.option("--verbose", "-v", is_flag=True, help="Also tell its id, cluster, attempts and times.")
@options.as_json
@options.fleet
def call(
    app: str,
    file: Path | None,
    data: str | None,
    deadline: float | None,
    request_id: str | None,
    verbose: bool,
    as_json: bool,
    fleet: str | None,
) -> None:
    """Send one request, and print the result.

    A FILE is sent as bytes, and - is standard input. Text and bytes are printed as they are, all else as JSON.

    Example: astraray call hello --data '"Ada"'
    """
    import astraray
    from astraray.replies import tell
    from astraray_ops.cli.output import print_value
    from astraray_ops.map_files import read_file

    if (file is None) == (data is None):
        raise click.UsageError("give either a FILE or --data JSON")
    value = read_file(Path("/dev/stdin") if str(file) == "-" else file) if file else _value(data)
    with astraray.connect(fleet, subset=_ONE_CALL_SUBSET) as connection:
        try:
            reply = connection.app(app).request(value, deadline=deadline, request_id=request_id)
        except AstraRayError as error:
            if error.attempts:
                click.echo(tell(error), err=True)
            raise
    if verbose:
        click.echo(tell(reply), err=True)
    print_value(reply.value, as_json)


@click.command("map")
@options.app
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--inputs",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
    help="A JSON Lines file of values. - is standard input.",
)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Write here, and skip what it holds.")
@click.option("--priority", type=click.Choice(["batch", "live"], case_sensitive=False), default="batch")
@options.deadline
@options.fleet
def map_(
    app: str,
    paths: tuple[Path, ...],
    inputs: Path | None,
    out: Path | None,
    priority: Literal["batch", "live"],
    deadline: float | None,
    fleet: str | None,
) -> int:
    """Send many files or values, and write JSON Lines.

    A failed item stops nothing. With --out, the same command again repeats only what failed or never ran.

    Example: astraray map ocr scans/ --out text.jsonl
    """
    from astraray import Step, values
    from astraray_ops import map_files
    from astraray_ops.cli.output import bar

    if bool(paths) == bool(inputs):
        raise click.UsageError("give either PATHs or --inputs FILE")
    if inputs and out and out.exists() and inputs.exists() and out.samefile(inputs):
        raise click.UsageError("--out is the same file as --inputs")
    files = map_files.list_files(paths, out)

    def listed() -> Iterator[tuple[map_files.Item, int, str]]:
        every = map_files.read_lines(inputs) if inputs else ((map_files.Item(file), 0, file) for file in files)
        return (entry for entry in every if entry[0] not in done)

    def loaded() -> Iterator[tuple[map_files.Item, Any]]:
        for item, number, text in listed():
            try:
                yield item, values.from_json(text) if inputs else map_files.read_file(Path(text))
            except AstraRayError as error:
                write(item, None, type(error)(f"line {number} of {inputs} is {error}") if inputs else error)

    def write(item: map_files.Item, value: Any, error: AstraRayError | None) -> None:
        try:
            line = map_files.result_line(item, value, error)
        except InvalidInput as unwritable:
            line = map_files.result_line(item, None, error := unwritable)
        with writing:
            sink.write(line)
            sink.flush()
            counts[bool(error)] += 1
            progress(Step("map", f"{counts[0]:,} done, {counts[1]:,} failed", sum(counts), total))

    counts, writing = [0, 0], threading.Lock()
    with options.connect(fleet) as connection, contextlib.ExitStack() as stack:
        list(connection.app(app).map([]))  # an unknown app is refused before --out is touched
        progress = stack.enter_context(bar())
        done, sink = stack.enter_context(map_files.resume(out)) if out else (map_files.Done(), sys.stdout)
        total = sum(1 for _ in listed()) if inputs is None or inputs.is_file() else 0
        for result in connection.app(app).map(loaded(), keyed=True, deadline=deadline, priority=priority):
            write(result.key, result.value, result.error)
    again = "; the same command repeats those" * bool(out and counts[1])
    click.echo(f"{counts[0]:,} succeeded, {counts[1]:,} failed{again}", err=True)
    return int(counts[1] > 0)


COMMANDS = [run, call, map_]
