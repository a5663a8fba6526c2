"""The rewrite engine: Rewrites, the matchers that say where they apply, the greedy driver and the constant folder."""

from pir.rewrite.definition import Exactness, Match, Matcher, Rewrite
from pir.rewrite.driver import Driver
from pir.rewrite.editing import Editor, Transaction
from pir.rewrite.folding import FOLD_CONSTANTS, evaluated, uniform_value
from pir.rewrite.inlining import INLINE
from pir.rewrite.matchers import ByName, Custom, peephole
from pir.rewrite.pattern import Pattern
from pir.rewrite.replacement import Replacement, RewriteSet, keep_requirements

__all__ = [
    "FOLD_CONSTANTS",
    "INLINE",
    "ByName",
    "Custom",
    "Driver",
    "Editor",
    "Exactness",
    "Match",
    "Matcher",
    "Pattern",
    "Replacement",
    "Rewrite",
    "RewriteSet",
    "Transaction",
    "evaluated",
    "keep_requirements",
    "peephole",
    "uniform_value",
]
