"""The fuzzer's groups: how each draws a recipe, builds it and checks the result."""

from collections.abc import Callable
from typing import NamedTuple

from tests.fuzz import checks, large, moves, networks, recipes


class Group(NamedTuple):
    checks: list[Callable]
    count: int
    """How many programs a full run has."""
    recipe: Callable = lambda seed: recipes.random_recipe(seed, moves.NAMES)
    build: Callable = checks.Case


GROUPS = {
    "passes": Group(checks.PASSES, 20_000),
    "onnx": Group(checks.EXPORTS, 2_000),
    "raising": Group([checks.raising], 2_000),
    "compiled": Group([checks.compiled], 2_000),
    "large": Group([large.compiled_network], 3_000, networks.random_recipe, networks.Network),
}
