"""Progress of slow start-up work. The library reports it, and an application chooses whether to display it."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Display = Callable[[Collection, str], Iterable]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def track_progress(items: Collection[Item], description: str) -> Iterable[Item]:
    """Return an iterable over `items`, which shows its progress inside `display_progress` if there are several."""
    display = _display.get()
    return items if display is None or len(items) < 2 else display(items, description)


@contextmanager
def display_progress(display: Display) -> Iterator[None]:
    """Iterate through `display(items, description)`, such as `tqdm`, in each call of `track_progress`."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
