"""Short, well-formed files that stand for more than any machine can do, or hold the wrong kind of value."""

import re

import numpy as np
import onnx
import pytest

import pirkit as pk
from tests.files.guarded import refusal_of

MANY_DIMS = [f"a{axis}" for axis in range(30)]


def with_size(size):
    return f'input "all" %all: float32[n, m, k]\ninput "x" %x: float32[{size}]'


def with_op(call, result="float32[2, 2]"):
    return f'input "x" %x: float32[2, 2]\n%y = {call} : {result}'


def nested_conds(depth):
    opening, closing = "cond(%c) {defines=[]}\nregion () {\n", "yield\n}\nregion () {\nyield\n}\n"
    return 'input "c" %c: bool[]\n' + opening * depth + closing * depth


TEXTS = {
    "elements": (with_size(10**12), "limit is 68,719,476,736 elements"),
    "elements of a result": (with_op(f"iota() {{size={10**12}}}", f"int64[{10**12}]"), "a result of iota.*limit"),
    "empty but huge": (with_size(f"0, {10**20}"), "limit is"),
    "rank": (with_size(", ".join("1" * 100)), "100 axes"),
    "minima": (with_size("min(" * 60 + "n" + "".join(f", m + {i})*2" for i in range(60))), "too complicated"),
    "remainders": (with_size("n" + "".join(f" % {1000 - i}" for i in range(60))), "too complicated"),
    "digits": (with_size("*".join(["n", *["9" * 399] * 50])), "too large"),
    "degree": (with_size("*".join("n" * 50_000)), "too complicated"),
    "terms": (with_size("+".join(f"a{i}" for i in range(5000))), "no input has each of those sizes"),
    "long division": (with_size("*".join("k" * 60) + " // (k + m + n + 1)"), "too many terms"),
    "product of sums": (
        f'input "a" %a: bool[{", ".join(MANY_DIMS)}]\ninput "x" %x: bool[{" + 1, ".join(MANY_DIMS)}]\n'
        "%y = reshape(%x) {shape=[1]} : bool[1]",
        "too many terms",
    ),
    "open string": ('input "' + '\\"' * 500_000, "expected a quoted string"),
    "regions": (nested_conds(5000), "nested more than 128 deep"),
    "brackets": (with_size("(" * 100_000), "nested too deeply"),
    "cycle": (with_op("add(%x, %y)"), "%y is not defined above"),
    "wide number": (with_op(f"dim_value() {{dim={2**70}}}", "int64[]"), "64 bits"),
    "text for a flag": (with_op('cumsum(%x) {axis=0, reverse="False"}'), "reverse must be True or False"),
    "flags for axes": (with_op("transpose(%x) {axes=[True, False]}"), "axes must permute"),
    "attribute twice": (with_op("cumsum(%x) {axis=0, axis=1, reverse=False}"), "axis stands twice"),
    "defines": (with_op("nonzero(%x) {defines=bool}"), "defines must list symbols"),
    "bytes for bools": (with_op('constant() {value=bool[2] base64 "AgM="}', "bool[2]"), "other than 0 and 1"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_an_absurd_text(name, tmp_path):
    body, cause = TEXTS[name]
    (tmp_path / "model.txt").write_text(f"program {{\n{body}\n}}\n")
    assert re.search(cause, refusal_of(tmp_path / "model.txt"))


def test_regions_as_deep_as_the_limit_run():
    prog = pk.parse(f'program {{\n{nested_conds(128)}output "y" %c\n}}')
    assert pk.interpret(prog, {"c": True})["y"]


def test_a_program_beyond_the_limits_is_not_saved(tmp_path, scratch_rules):
    @pk.register_composite("files test/huge inside")
    def huge_inside(x):
        return pk.broadcast_to(x, [10**6, 10**6]).sum()

    with pk.Program() as prog:
        prog.output("y", huge_inside(prog.input("x", [], "float32")))
    with pytest.raises(pk.PirError, match="cannot write .*model.pir: a result of broadcast.*limit"):
        pk.save(prog, tmp_path / "model.pir")
    assert not any(tmp_path.iterdir())


SPLITS = " ".join(f"s{i} = SplitToSequence(x{i}) x{i + 1} = ConcatFromSequence<axis = 0>(s{i})" for i in range(300))
GRAPHS = {
    "product of sums": (
        f"float[{', '.join(MANY_DIMS)}] x",
        f"p = Constant<value_ints = {[1] * 60}>() a = Pad(x, p) y = Flatten<axis = 0>(a)",
        "too many terms",
    ),
    "sequences": ("float[4096] x0", f"{SPLITS} y = Abs(x300)", "expands to more than"),
    "long setting": ("float[2] x, int64[1000000000] n", "y = OneHot(n, n, x)", "a few numbers"),
    "factors": ("float[n] x", f'y = Einsum<equation = "{",".join("i" * 3000)}">({",".join("x" * 3000)})', "at most 64"),
    "neighbours": (f"float{[2] * 22} x, float{[2, *[1] * 20, 20]} g", "y = GridSample(x, g)", "1048576 neighbours"),
    "long text": ("float[n] x", f'y = Gelu<approximate = "{"tanh" * 100_000}">(x)', "approximate must be"),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_an_absurd_onnx_model(name, tmp_path):
    inputs, nodes, cause = GRAPHS[name]
    text = f'<ir_version: 10, opset_import: ["": 20]> absurd ({inputs}) => (float[] y) {{ {nodes} }}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    assert re.search(cause, refusal_of(tmp_path / "model.onnx"))


def test_a_lack_of_memory_names_the_file(tmp_path, monkeypatch):
    (tmp_path / "model.txt").write_text("program {\n}\n")
    monkeypatch.setattr("pirkit.formats.text_file.parse", lambda text: np.empty(2**60, "uint8"))
    with pytest.raises(pk.PirError, match="model.txt: there is not enough memory"):
        pk.load(tmp_path / "model.txt")
