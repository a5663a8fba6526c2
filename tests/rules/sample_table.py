"""The samples of the built-in rules: `SAMPLES` in each module of tests/rules/samples."""

import importlib
from pathlib import Path

from tests.rules.sample_arrays import in_float64


class Case:
    """One call of an op. Arrays, also inside lists and attributes, become inputs; the rest is passed as it is.

    `reference` takes the same arguments, as arrays. For a random op it draws too, or gives the expected value.
    """

    def __init__(self, op, /, *arguments, reference, **attributes):
        self.op, self.arguments, self.reference, self.attributes = op, arguments, reference, attributes
        self.options = {}

    def checked_with(self, **options):
        """Set `rtol` and `atol`, or `derivatives`, the highest order that is the true derivative of the op."""
        self.options.update(options)
        return self

    @property
    def name(self):
        return getattr(self.op, "op_name", self.op.__name__)


def by_formula(op, *arguments, formula, **attributes):
    """A case whose reference is `formula`, evaluated in float64."""
    return Case(op, *arguments, reference=in_float64(formula), **attributes)


def samples_by_family():
    families = sorted(path.stem for path in Path(__file__).with_name("samples").glob("*.py"))
    return {family: importlib.import_module(f"tests.rules.samples.{family}").SAMPLES for family in families}
