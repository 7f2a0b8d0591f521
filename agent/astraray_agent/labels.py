"""What a node's labels may be."""

import re
from collections.abc import Mapping

from astraray.errors import InvalidInput

_LABEL = re.compile(r"[\w./-]{1,63}=[\w./:-]{1,63}", re.ASCII)
_MOST = 32


def check_labels(labels: Mapping[str, str]) -> None:
    if len(labels) > _MOST:
        raise InvalidInput(f"a node has at most {_MOST} labels")
    for word in map("=".join, labels.items()):
        if not _LABEL.fullmatch(word):
            raise InvalidInput(f"{word[:130]!r} is not KEY=VALUE, each of up to 63 letters, digits and . _ - /")
