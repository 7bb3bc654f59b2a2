"""The patterns, in the order in which they get to claim nodes."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from torch.fx import Graph, Node

from inductor_patterns import internals
from inductor_patterns.chain import Chain
from inductor_patterns.declining import Declined
from qops.graphs.nodes import arguments
from qops.ops.families import Family

Handler = TypeVar("Handler", bound=Callable[..., None])


class Stage(enum.Enum):
    """The order of matching. An earlier stage absorbs nodes that a later one would fuse alone."""

    ATTENTION = enum.auto()
    PRODUCT = enum.auto()
    NORM = enum.auto()
    CAT = enum.auto()
    MOVEMENT = enum.auto()
    TABLE = enum.auto()
    MULTIPLY = enum.auto()
    ADD = enum.auto()
    ACTIVATION = enum.auto()
    REQUANTIZE = enum.auto()
    BOUNDARY = enum.auto()


@dataclass(frozen=True)
class Pattern:
    """A handler, and the core ops that it is tried on.

    Attributes:
        stage: When the pattern is tried.
        targets: The overloads that it matches as the core op.
        handler: Called as `handler(chain, *arguments)`, to fuse the chain or raise `Declined`.
        through: Other ops that the handler looks at, which must be respelled as ATen overloads too.
        obstacle: Returns the reason why a node cannot be fused, or None. It runs before the
            handler.
    """

    stage: Stage
    targets: tuple[Any, ...]
    handler: Callable[..., None]
    through: tuple[Any, ...] = ()
    obstacle: Callable[[Node], str | None] = lambda _: None


PATTERNS: list[Pattern] = []


def pattern(
    stage: Stage, *kinds: Any, through: tuple[Any, ...] = ()
) -> Callable[[Handler], Handler]:
    """Registers `handler(chain, *arguments)`, which fuses the chain or raises `Declined`.

    Each of `kinds` is a `Family` from `qops.ops.families`, or a single overload.
    """

    def register(handler: Handler) -> Handler:
        for family in (each for each in kinds if isinstance(each, Family)):
            PATTERNS.append(Pattern(stage, family.targets, handler, through, family.obstacle))
        if targets := tuple(each for each in kinds if not isinstance(each, Family)):
            PATTERNS.append(Pattern(stage, targets, handler, through))
        return handler

    return register


def _attempt(
    pattern: Pattern,
    start: Callable[[Node], Chain],
    match: internals.Match,
    *_: Any,
    **__: Any,
) -> None:
    chain = start(match.output_node())
    try:
        if obstacle := pattern.obstacle(chain.core):
            raise Declined(obstacle)
        pattern.handler(chain, *arguments(chain.core))
    except Declined as reason:
        chain.abandon(str(reason))


def apply_patterns(
    graph: Graph,
    patterns: list[Pattern],
    start: Callable[[Node], Chain],
    stages: Iterable[Stage] = Stage,
) -> None:
    """Tries `patterns` on `graph`, stage by stage. `start` makes the chain for a core op."""
    for stage in stages:
        matcher = internals.PatternMatcherPass(f"qops_{stage.name.lower()}")
        for each in patterns:
            if each.stage is stage:
                # Only the core op is matched, so that a near miss still gets its reason.
                core = internals.CallFunctionVarArgs(list(each.targets), users=internals.MULTIPLE)
                register = internals.register_graph_pattern(core, pass_dict=matcher)
                register(partial(_attempt, each, start))
        matcher.apply(graph)
