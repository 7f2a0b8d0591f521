"""The files of `astraray map`: inputs, and JSON Lines of results from which an interrupted run goes on."""

import contextlib
import fcntl
import json
import os
import sys
import tempfile
import zlib
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from astraray import values
from astraray.errors import AstraRayError, InvalidInput, TooLarge

_START = '{"key": '
_MAX_VALUES = 2**30


class Item(NamedTuple):
    key: str | int
    """A file's path, or a value's position among those of its file, from 0."""
    check: int = 0
    """A value's CRC-32, made odd. By it a resumed run sees that the position still holds the same value."""


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(values.MAX_VALUE + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) > values.MAX_VALUE:
        raise TooLarge(f"{path} is too large; {values.LIMIT}")
    return data


def list_files(paths: Sequence[Path], out: Path | None) -> list[str]:
    """A folder stands for all the files under it that are not hidden."""
    found: dict[str, None] = {}
    for path in paths:
        inside = (file for file in path.rglob("*") if file.is_file() and "/." not in f"/{file.relative_to(path)}")
        found |= dict.fromkeys(map(str, sorted(inside) if path.is_dir() else [path]))
    return [file for file in found if not (out and out.exists() and out.samefile(file))]


def read_lines(path: Path) -> Iterator[tuple[Item, int, str]]:
    """Yield each line that is not blank, with its number."""
    position = 0
    source = sys.stdin.fileno() if str(path) == "-" else path
    try:
        with open(source, encoding="utf-8-sig") as file:  # noqa: PTH123 (it may be a descriptor)
            for number, line in enumerate(iter(lambda: file.readline(values.MAX_JSON + 1), ""), 1):
                if len(line) > values.MAX_JSON:
                    raise TooLarge(f"line {number} of {path} is too long; {values.LIMIT}")
                if text := line.strip():
                    yield Item(position, zlib.crc32(text.encode()) | 1), number, text
                    position += 1
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text; save it as UTF-8") from None


def result_line(item: Item, value: Any, error: AstraRayError | None) -> str:
    outcome = {"error": error.to_dict()} if error else {"value": value}
    line = values.to_json({"key": item.key, **outcome, **({"check": item.check} if item.check else {})})
    return line.encode(errors="backslashreplace").decode() + "\n"  # a file's name need not be UTF-8


class Done:
    """The items that have a result. Four bytes for each value, so that millions fit."""

    def __init__(self) -> None:
        self._files: set[str] = set()
        self._checks = array("I")

    def add(self, item: Item) -> None:
        if isinstance(item.key, str):
            self._files.add(item.key)
        else:
            self._checks.frombytes(bytes(self._checks.itemsize * max(item.key + 1 - len(self._checks), 0)))
            self._checks[item.key] = item.check or 2

    def __contains__(self, item: Item) -> bool:
        if isinstance(item.key, str):
            return item.key in self._files
        check = self._checks[item.key] if item.key < len(self._checks) else 0
        if check not in (0, 2, item.check):
            raise InvalidInput(
                f"the input with key {item.key} has changed since its result was written; choose another --out"
            )
        return check != 0


@contextlib.contextmanager
def resume(out: Path) -> Iterator[tuple[Done, IO[str]]]:
    """Take out the failures and a torn last line, which are about to be repeated. Yield what is left, and the file."""
    done = Done()
    if out.exists() and not out.is_file():
        with out.open("w", encoding="utf-8") as stream:
            yield done, stream
        return
    out.open("a").close()
    with (
        out.open(encoding="utf-8-sig", errors="surrogateescape") as old,
        tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=out.resolve().parent, prefix=".", delete=False) as new,
    ):
        try:
            for file in (old, new):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _keep_results(old, new, done)
            new.flush()
            os.fchmod(new.fileno(), out.stat().st_mode)
            os.fsync(new.fileno())
            Path(new.name).replace(out.resolve())
        except BlockingIOError:
            raise InvalidInput(f"another `astraray map` is writing {out}") from None
        finally:
            Path(new.name).unlink(missing_ok=True)
        yield done, new


def _keep_results(old: IO[str], new: IO[str], done: Done) -> None:
    for number, line in enumerate(old, 1):
        record: Any = None
        with contextlib.suppress(ValueError, RecursionError):
            line.encode()  # refuses what was not UTF-8
            record = json.loads(line)
        match record:
            case {"key": str() | int(), "error": dict()}:
                pass
            case {"key": key, "value": _} if _is_item(key, check := record.get("check", 0)):
                done.add(Item(key, check))
                new.write(line.rstrip("\n") + "\n")
            case _ if line.strip() and (line.endswith("\n") or not _START.startswith(line[: len(_START)])):
                raise InvalidInput(f"line {number} of {old.name} is no result of `astraray map`; choose another --out")


def _is_item(key: Any, check: Any) -> bool:
    is_position = isinstance(key, int) and 0 <= key < _MAX_VALUES
    return isinstance(key, str) or (is_position and isinstance(check, int) and 0 <= check < 2**32)
