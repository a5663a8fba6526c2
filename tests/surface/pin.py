"""The text of public-surface.txt: one line for each thing that later versions must keep."""

import importlib
import inspect

import pirkit as pk
from tests.surface.offered import PACKAGES, RETURNED, call_of, command_arguments, environment_variables, members_of

_HEADER = """\
# What users may rely on. `make reference` writes this file from the code.
# A new line is a promise. A line that changes or goes breaks one, unless it only gains an optional argument.
"""


def surface_text():
    sections = {}
    for name in (*PACKAGES, "pirkit.onnx_backend"):
        module = importlib.import_module(name)
        items = {each: getattr(module, each) for each in sorted(module.__all__)}
        if name in PACKAGES[:-1]:
            sections[name] = [f"{each} is pirkit.{each}" for each in items if getattr(pk, each) is items[each]]
        else:
            sections[name] = [line for each, item in items.items() for line in _lines(each, item)]
    for function, classes in RETURNED.items():
        sections[f"what {function} gives"] = [line for cls in classes for line in _lines(cls.__name__, cls)[1:]]
    sections["composites that have no function of their name"] = sorted(pk.composites() - set(pk.__all__))
    sections["commands"] = [
        line for command, arguments in command_arguments().items() for line in (command, *_under(command, arguments))
    ]
    sections["environment"] = environment_variables()
    return _HEADER + "".join(f"\n[{title}]\n" + "\n".join(lines) + "\n" for title, lines in sections.items())


def _under(command, arguments):
    return [f"{command} {argument}" for argument in arguments]


def _lines(name, item):
    members = members_of(item) if inspect.isclass(item) else {}
    return [call_of(name, item), *(call_of(f"{name}.{each}", members[each]) for each in sorted(members))]
