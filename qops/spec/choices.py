"""The names that a text argument may take, which the native kernels know as an enum."""

from collections.abc import Iterable

# Each C++ enum's name, with its members.
ENUMS: dict[str, tuple[str, ...]] = {}


def choices(enum: str, names: Iterable[str]) -> tuple[str, ...]:
    """Declares `enum qops_<enum>`. Version 1 blobs store positions, so new names go last."""
    ENUMS[enum] = tuple(names)
    return ENUMS[enum]


def check_choice(argument: str, given: str, allowed: tuple[str, ...]) -> None:
    if given not in allowed:
        raise ValueError(f"{argument} must be one of {allowed}, got {given!r}")
