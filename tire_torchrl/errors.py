"""Errors caused by the user's input, and the checks that raise them."""

import difflib
import math
import numbers
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Invalid input. The one-line message names the value, the cause and the fix.

    Examples:
        >>> try:
        ...     MixRewards(weight=-1)
        ... except InputError as error:
        ...     print(error)
        weight is -1, but must be a number of at least 0
    """


class MissingKeyError(InputError, KeyError):
    """A TensorDict lacks a key that a transform reads."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would wrap the message in quotes


def check_choice(name: str, value: object, choices: Collection[str], list_command: str | None = None) -> None:
    """Raise `InputError` if `value` is not in `choices`, and suggest the closest choice.

    The message lists the choices, or names the `list_command` that prints them. A suggestion replaces a long list.
    """
    if value in choices:
        return
    by_lowercase = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(str(value).lower(), by_lowercase, n=1, cutoff=0.5)
    hint = f"did you mean {by_lowercase[matches[0]]!r}?" if matches else ""
    listing = f"see `{list_command}`" if list_command else f"choose from {', '.join(dict.fromkeys(choices))}"
    if hint and len(choices) > 20:
        listing = ""
    raise InputError(f"unknown {name} {value!r}; {hint} {listing}".replace("  ", " ").strip())


def check_positive(*, allow_infinite: bool = False, **values: float) -> None:
    """Raise `InputError` for a value that is zero, negative, NaN or, unless `allow_infinite`, infinite.

    Args:
        allow_infinite: Whether infinity is valid.
        **values: The values to check, by the names that the message shows.
    """
    for name, value in values.items():
        if not value > 0 or (math.isinf(value) and not allow_infinite):
            raise InputError(f"{name} is {value}, but must be a number above 0")


def check_range(low: float, high: float = math.inf, **values: float) -> None:
    """Raise `InputError` for a value that is not finite or is outside [`low`, `high`].

    Args:
        low: The minimum valid value.
        high: The maximum valid value.
        **values: The values to check, by the names that the message shows.
    """
    for name, value in values.items():
        if not (low <= value <= high and math.isfinite(value)):
            bounds = f"of at least {low}" if math.isinf(high) else f"from {low} to {high}"
            raise InputError(f"{name} is {value}, but must be a number {bounds}")


def check_integer(minimum: int = 1, **values: int) -> None:
    """Raise `InputError` for a value that is not an integer or is below `minimum`."""
    for name, value in values.items():
        if not (isinstance(value, numbers.Integral) and value >= minimum):
            raise InputError(f"{name} is {value!r}, but must be an integer of at least {minimum}")


def _is_raised_by_env(error: OSError) -> bool:
    """Whether `error`, such as a simulator's `TimeoutError`, passed through Gymnasium, which calls all env code."""
    module_names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name.startswith("gymnasium.") for name in module_names)


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Exit with a one-line message instead of a traceback on invalid input or a file system error."""
    try:
        yield
    except (InputError, OSError) as error:
        if isinstance(error, OSError) and _is_raised_by_env(error):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
