"""What the quantizer tells its user, other than warnings: progress, and the `qops` logger."""

import logging
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")

LOGGER = logging.getLogger("qops")


def with_progress(
    items: Iterable[Item], title: str, unit: str, total: int | None = None
) -> Iterator[Item]:
    """Shows a bar on a terminal or in a notebook, and nothing in a log or a pipe."""
    LOGGER.info("%s", title)
    with tqdm(items, title, total, unit=unit, disable=None) as bar:
        yield from bar
