"""A recipe is the plain data from which one random program is built. Every recipe gives a well-typed program."""

import random
from typing import NamedTuple

_CHOICES_A_STEP = 64


class Step(NamedTuple):
    move: str
    choices: tuple[int, ...]
    """Each picks one of a list of options, whose first is the simplest. Missing choices count as 0."""


class Recipe(NamedTuple):
    steps: tuple[Step, ...]
    sizes: tuple[tuple[int, int], ...]
    """For each run, what the symbols m and n stand for."""
    extremes: bool
    """Whether the data holds NaN, infinities, -0.0 and the ends of the integer ranges."""
    exact: bool
    """Whether a rounded result is only ever an output, so that runtimes which round differently must still agree."""
    variant: int
    """Decides what a check has to choose, such as the target of an export."""


class Chooser:
    """Makes the decisions of one step after another."""

    _choices, _cursor = (), 0

    def choose_from(self, choices):
        self._choices, self._cursor = choices, 0

    def pick(self, options):
        self._cursor += 1
        return options[self._choices[self._cursor - 1] % len(options) if self._cursor <= len(self._choices) else 0]

    def chance(self, probability):
        return self.pick(range(20)) >= 20 * (1 - probability)

    def shuffled(self, items):
        left = list(items)
        return [left.pop(self.pick(range(len(left)))) for _ in range(len(left))]


def random_step(rng, move):
    return Step(move, tuple(rng.getrandbits(16) for _ in range(_CHOICES_A_STEP)))


def random_recipe(seed, moves):
    """`moves` lists names, each as often as it should be drawn."""
    rng = random.Random(seed)
    names = ["source", *rng.choices(moves, k=rng.choice([2, 3, 4, 6, 10]))]
    steps = [random_step(rng, name) for name in names]
    sizes = [tuple(rng.choice([0, 1, 2, 3, 3, 4, 4, 5, 6, 7, 8, 17, 33]) for _ in "mn") for _ in range(2)]
    return Recipe(tuple(steps), tuple(sizes), extremes=rng.random() < 0.4, exact=rng.random() < 0.8, variant=seed)


def shrunk(recipe, still_fails):
    """A recipe that fails too, and that no single simplification leaves failing."""
    while True:
        before = recipe
        for simplify in (_without_steps, _with_plainer_runs, _with_fewer_choices, _with_first_options):
            recipe = simplify(recipe, still_fails)
        if recipe == before:
            return recipe


def _first_failing(recipe, candidates, still_fails):
    return next((each for each in candidates if each != recipe and still_fails(each)), recipe)


def _without_steps(recipe, still_fails):
    for place in reversed(range(len(recipe.steps))):
        fewer = recipe._replace(steps=recipe.steps[:place] + recipe.steps[place + 1 :])
        recipe = _first_failing(recipe, [fewer], still_fails)
    return recipe


def _with_plainer_runs(recipe, still_fails):
    recipe = _first_failing(recipe, (recipe._replace(sizes=(run,)) for run in [(2, 3), *recipe.sizes]), still_fails)
    return _first_failing(recipe, [recipe._replace(extremes=False)], still_fails)


def _with_choices(recipe, place, choices):
    steps = list(recipe.steps)
    steps[place] = steps[place]._replace(choices=choices)
    return recipe._replace(steps=tuple(steps))


def _with_fewer_choices(recipe, still_fails):
    for place, (_, choices) in enumerate(recipe.steps):
        shorter = [_with_choices(recipe, place, choices[:count]) for count in (0, 2, 4, 8, 16, 32)]
        recipe = _first_failing(recipe, shorter, still_fails)
    return recipe


def _with_first_options(recipe, still_fails):
    for place in range(len(recipe.steps)):
        for position in range(len(recipe.steps[place].choices)):
            choices = recipe.steps[place].choices
            zeroed = _with_choices(recipe, place, (*choices[:position], 0, *choices[position + 1 :]))
            recipe = _first_failing(recipe, [zeroed], still_fails)
    return recipe
