"""Fuzz at length. Each fault is shrunk and printed, with the command that repeats it."""

import argparse
import faulthandler
import itertools
import os
import sys
import traceback
from collections import Counter
from contextlib import suppress

import numpy as np

from tests.fuzz.checks import Case, NotApplicableError
from tests.fuzz.groups import GROUPS
from tests.fuzz.recipes import shrunk

_COUNTS = {name: group.count for name, group in GROUPS.items()}


def error_of(check, recipe, build=Case):
    try:
        check(build(recipe))
    except NotApplicableError:
        return None
    except Exception as error:
        return error
    return None


def report(check, recipe, build):
    kind = type(error_of(check, recipe, build))
    recipe = shrunk(recipe, lambda simpler: isinstance(error_of(check, simpler, build), kind))
    print(recipe)
    with suppress(Exception), np.printoptions(edgeitems=1):  # the fault may be in building it
        case = build(recipe)
        print(case.program, *case.feeds, sep="\n")
    traceback.print_exception(error_of(check, recipe, build), limit=-4, file=sys.stdout)


def fuzz(group, first, count, shrinks):
    """Go on until some check has applied to `count` programs. Returns the number of faults."""
    agreed, programs, faults = Counter(), 0, 0
    checks, _, recipe_for, build = GROUPS[group]
    for seed in itertools.count(first):
        print(f"{group}: seed {seed}", end="\r", file=sys.stderr)  # also tells which one, if the process dies
        recipe, case, applied = recipe_for(seed), None, False
        for check in checks:
            try:
                check(case := case or build(recipe))
                agreed[check.__name__] += 1
            except NotApplicableError:
                continue
            except Exception as error:
                faults += 1
                summary = " ".join(str(error).split())[:200]
                print(f"{group} --first {seed} --count 1: {check.__name__} raises {type(error).__name__}: {summary}")
                if shrinks:
                    report(check, recipe, build)
                applied = True
                break
            applied = True
        if (programs := programs + applied) >= count:
            break
    print(f"{group}: {faults} faults in {programs} programs, seeds {first} to {seed}; agreed: {dict(agreed)}")
    return faults


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("group", nargs="?", choices=GROUPS, help="the default is all of them")
    parser.add_argument("--first", type=int, default=0, help="the seed to start at")
    parser.add_argument("--count", type=int, help=f"how many programs; the default is {_COUNTS}")
    parser.add_argument("--no-shrink", action="store_true", help="only list the faults")
    arguments = parser.parse_args()
    os.environ["PIRKIT_VERIFY_KERNELS"] = "1"
    faulthandler.enable()
    sys.stdout.reconfigure(line_buffering=True)
    groups = [arguments.group] if arguments.group else GROUPS
    faults = [fuzz(g, arguments.first, arguments.count or _COUNTS[g], not arguments.no_shrink) for g in groups]
    return 1 if any(faults) else 0


if __name__ == "__main__":
    sys.exit(main())
