"""The manual's two reference pages, from signatures and docstrings."""

import inspect
import re
from collections import defaultdict

import pirkit as pk
from tests.surface.offered import RETURNED, call_of, members_of

_GENERATED = "<!-- `make reference` writes this page from the code. -->"

_TOPICS = {
    "Programs": ("programs.md", "Program Tensor compile interpret parse PirError"),
    "Rules": ("rules.md", "register_composite op_check composites PRIMITIVES"),
    "Passes": ("passes.md", "to_prim prune simplify verify PassManager insert_before Value Operation Block"),
    "Raising": ("raising.md", "to_composite"),
    "Rewrites": ("rewrites.md", "rewrite apply_rewrites register_rewrite"),
    "Legalising": ("legalize.md", "Target legalize"),
    "Training": ("training.md", "grad sgd adamw clip_by_global_norm recompute"),
    "Capture": (
        "capture.md",
        "to_static InputSpec Layer Linear Embedding Conv2D LayerNorm BatchNorm Dropout Sequential",
    ),
    "Files": ("file-format.md", "load save"),
    "PyTorch": ("pytorch.md", "from_torch to_torch torch_op"),
    "Checking": ("checking.md", "compare extract"),
    "Sharding": ("sharding.md", "ProcessMesh Shard Replicate Partial shard_tensor reshard sharding_plan"),
}

_FAMILIES = {
    "Creation": "creation operands",
    "Elementwise": "elementwise floats",
    "Trigonometry": "trigonometry",
    "Special functions": "gamma special",
    "Shapes": "movement shapes padding diagonals",
    "Indexing": "indexing gathering selection sorting",
    "Reductions": "reductions statistics cumulative frequencies",
    "Matrices": "linear linear_algebra factorizations einsum",
    "Norms and distances": "norms distances",
    "Random numbers": "random",
    "Control flow and sizes": "control dims",
    "Debugging": "printing",
    "Activations": "activations",
    "Dense layers": "dense bags",
    "Normalisation": "normalizations batch_norm",
    "Convolution": "convolution",
    "Pooling": "pooling",
    "Resizing and sampling": "resampling sampling shuffles",
    "Attention": "attention",
    "Recurrent layers": "recurrent",
    "Quantisation": "quantization",
    "Losses": "losses cross_entropy",
}
"""Title -> the names of the files that define its ops."""


def api_page():
    placed = {name for _, names in _TOPICS.values() for name in names.split()}
    if unplaced := set(pk.__all__) - set(pk.ops.__all__) - placed:
        raise LookupError(f"give {sorted(unplaced)} a topic in {__file__}")
    parts = [
        "# API reference",
        _GENERATED,
        "These names, with the [ops](reference-ops.md), are all of `import pirkit as pk`. A member that the manual\n"
        "does not name is internal, and so is every submodule but "
        "[`pirkit.onnx_backend`](onnx-import.md#the-backend-interface).\n"
        "A Value's `type` and an Operation's `location` can be compared and printed; their fields are internal.",
    ]
    for title, (guide, names) in _TOPICS.items():
        parts += [f"## {title}", f"See the [guide]({guide})."]
        for name in names.split():
            parts += [f"### {name}", *_entry(name, getattr(pk, name))]
    return "\n\n".join(filter(None, parts)) + "\n"


def _entry(name, item):
    if item is pk.PRIMITIVES:
        return [
            "The names of the [primitive ops](reference-primitives.md), as a frozenset:",
            " ".join(f"`{each}`" for each in sorted(item)),
        ]
    call = call_of(name, item)
    parts = [f"`{call}`" * (call != name), _doc(item), _member_list(item) if inspect.isclass(item) else ""]
    for cls in RETURNED.get(name, ()):
        parts += [f"**{cls.__name__}** has:", _member_list(cls)]
    return parts


def _member_list(cls):
    docs = {call_of(name, member): _member_doc(cls, name, member) for name, member in members_of(cls).items()}
    bare = ", ".join(f"`{call}`" for call, doc in docs.items() if not doc)
    return "\n".join(
        [*(f"- `{call}`: {_one_line(doc)}" for call, doc in docs.items() if doc), *[f"- {bare}"] * bool(bare)]
    )


def _member_doc(cls, name, member):
    if inspect.isfunction(member) or isinstance(member, property):
        return _doc(member)
    # Python drops the docstring under an attribute's assignment.
    pattern = rf'^( +)(?:self\.)?{name}\b[^\n]*\n(?:\1[ \]}})][^\n]*\n)*\1"""(.*?)"""'
    found = re.search(pattern, inspect.getsource(cls), re.MULTILINE | re.DOTALL)
    return _as_markdown(found[2]) if found else ""


def ops_page():
    title_of = {file: title for title, files in _FAMILIES.items() for file in files.split()}
    names_of, entries = defaultdict(list), defaultdict(list)
    for name in sorted(pk.ops.__all__):
        names_of[getattr(pk, name)].append(name)
    for op, names in names_of.items():
        name, *aliases = sorted(names, key=lambda each, op=op: each != op.__name__)
        file = inspect.unwrap(op).__module__.rpartition(".")[2]
        if file not in title_of:
            raise LookupError(f"give {op.__module__} a family in {__file__}")
        also = "".join(f" Also `{alias}`." for alias in aliases)
        entries[title_of[file]].append(f"- `{call_of(name, op)}`: {_one_line(_doc(op))}{also}")
    parts = [
        "# Op reference",
        _GENERATED,
        "Each op is a function in `pirkit`, called inside `with prog:`, a rule or a captured function, or on arrays.\n"
        "[Basic ops](ops.md) and [Layers](layers.md) give the conventions, and where frameworks differ.",
        " ·\n".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in _FAMILIES),
        *(f"## {title}\n\n" + "\n".join(sorted(entries[title])) for title in _FAMILIES),
    ]
    return "\n\n".join(parts) + "\n"


def _doc(item):
    return _as_markdown(inspect.cleandoc(item.__doc__ or ""))


def _as_markdown(text):
    """Outside code spans, a formula's `*`, `<` and `](` are not markup."""
    pieces = text.split("`")
    pieces[::2] = [re.sub(r"\*|<(?=\w)|\](?=\()", r"\\\g<0>", piece) for piece in pieces[::2]]
    return "`".join(pieces)


def _one_line(text):
    return " ".join(text.split())
