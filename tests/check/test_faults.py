"""Wrong models that one small input, or an error scaled by the largest output, would pass."""

import numpy as np
import pytest

import pirkit as pk
from tests.check.models import lowered, normal, pair, write

VECTOR = "(float[n] x) => (float[n] y)"
MATRIX = "(float[n, 8] x) => (float[n, 8] y)"
SUM = "(float[n] x) => (float[1] y)"
WEIGHTS = {
    **{"zero": 0.0, "one": 1.0, "two": 2.0, "six": 6.0, "low": -1e9, "far": 1234.5, "near": 0.3},
    **{
        "i0": [0],
        "i1": [1],
        "i8": [8],
        "i9000": [9000],
        "n77": 77,
        "k": 4242,
        "n0": 0,
        "end": [2**62],
        "tiny": 1e-12,
        "yes": True,
    },
    "ones": np.ones(8, np.float32),
    "boxes": np.float32([640] * 4 + [0.01] * 4),
    "only_boxes": np.float32([640] * 4 + [0] * 4),
    "w": normal(8, 8),
    "n16": 16,
    "half_more": np.float32([1, 1.5]),
}


def branches(predicate, then="Abs(x)", otherwise="Neg(x)"):
    return (
        f"{predicate} y = If(p) <then_branch = t () => (float[n] a) {{ a = {then} }}, "
        f"else_branch = e () => (float[n] b) {{ b = {otherwise} }}>"
    )


FLAG = "(float[n] x, bool p) => (float[n] y)"
BY_SUM = "s = ReduceMin<keepdims = 0>(x) p = Greater(s, far)"
BY_SIZE = "s = Size(x) p = Equal(s, n77)"
LOOP = "y = Loop(COUNT, yes, x) <body = g (int64 i, bool c, float[n] v) => (bool d, float[n] u) "
LOOP += "{ d = Identity(c) u = Add(v, one) }>"
BY_MODE = "p = Equal(mode, k)"
TOKENS = "(int64[1, 8] ids, int64[1, 8] mask) => (float[1, 8] y)"
POOLED = "e = Gather(w, ids) m = Cast<to = 1>(mask) {} p = MatMul(kept, e) y = Squeeze(p, i0)"
POOL = POOLED.format("kept = Identity(m)")
RESIZE = 'y = Resize<nearest_mode = "round_prefer_{}">(x, , half_more)'

FAULTS = {
    "a shortcut for a full mask": (TOKENS, POOL, POOLED.format("a = ReduceMin(m) b = Add(a, one) kept = Mul(m, b)")),
    "a mask that keeps one place": (
        TOKENS,
        POOLED.format("s = ReduceSum(m) kept = Div(m, s)"),
        POOLED.format("s = ReduceSum(m) t = Max(s, two) kept = Div(m, t)"),
    ),
    "an additive mask": (
        "(float[n, 8] x, float[n, 8] mask) => (float[n, 8] y)",
        "s = Add(x, mask) y = Softmax(s)",
        "m = Relu(mask) s = Add(x, m) y = Softmax(s)",
    ),
    "an index from the end": (
        "(float[n] x, int64[m] i) => (float[m] y)",
        "y = Gather(x, i)",
        "j = Max(i, n0) y = Gather(x, j)",
    ),
    "a row from the end": ("(int64[2] i) => (float[2, 8] y)", "y = Gather(w, i)", "j = Abs(i) y = Gather(w, j)"),
    "what replaces NaN": (VECTOR, "c = IsNaN(x) y = Where(c, zero, x)", "c = IsNaN(x) y = Where(c, one, x)"),
    "what replaces inf": (VECTOR, "c = IsInf(x) y = Where(c, zero, x)", "y = Identity(x)"),
    "a path for whole blocks": (
        VECTOR,
        "y = Identity(x)",
        "s = Size(x) r = Mod(s, n16) c = Equal(r, n0) y = Where(c, zero, x)",
    ),
    "ties in resizing": ("(float[1, n] x) => (float[1, ?] y)", RESIZE.format("floor"), RESIZE.format("ceil")),
    "the values beside a mask": (
        "(float[n] x, bool[n] mask) => (float[n] y)",
        "y = Where(mask, x, low)",
        "m = Neg(x) y = Where(mask, m, low)",
    ),
    "the masked values": (
        "(float[n] x, int64[n] mask) => (float[n] y)",
        "c = Cast<to = 9>(mask) y = Where(c, x, low)",
        "c = Cast<to = 9>(mask) y = Where(c, x, zero)",
    ),
    "scores beside boxes": (MATRIX, "s = Sigmoid(x) y = Mul(s, boxes)", "s = Sigmoid(x) y = Mul(s, only_boxes)"),
    "relu for relu6": (VECTOR, "y = Clip(x, zero, six)", "y = Relu(x)"),
    "a far clip": (VECTOR, "y = Relu(x)", "y = Clip(x, zero, far)"),
    "softmax with no shift": (MATRIX, "y = Softmax(x)", "e = Exp(x) s = ReduceSum(e, i1) y = Div(e, s)"),
    "tanh by exp": (
        VECTOR,
        "y = Tanh(x)",
        "d = Mul(x, two) e = Exp(d) a = Sub(e, one) b = Add(e, one) y = Div(a, b)",
    ),
    "softplus by exp": (VECTOR, "y = Softplus(x)", "e = Exp(x) a = Add(e, one) y = Log(a)"),
    "epsilon": (MATRIX, "y = LayerNormalization(x, ones)", "y = LayerNormalization<epsilon = 1e-4>(x, ones)"),
    "a variance that cancels": (
        MATRIX,
        "m = ReduceMean(x, i1) d = Sub(x, m) q = Mul(d, d) v = ReduceMean(q, i1) y = Mul(v, ones)",
        "m = ReduceMean(x, i1) d = Mul(m, m) q = Mul(x, x) r = ReduceMean(q, i1) v = Sub(r, d) y = Mul(v, ones)",
    ),
    "the threshold itself": (
        VECTOR,
        "c = Greater(x, near) y = Where(c, x, low)",
        "c = GreaterOrEqual(x, near) y = Where(c, x, low)",
    ),
    "ties in rounding": (VECTOR, "y = Round(x)", "h = Div(one, two) a = Add(x, h) y = Floor(a)"),
    "a quotient by a reciprocal": (
        VECTOR,
        "a = Abs(x) b = Add(a, one) q = Div(b, b) y = Floor(q)",
        "a = Abs(x) b = Add(a, one) r = Reciprocal(b) q = Mul(b, r) y = Floor(q)",
    ),
    "a detour through float16": (
        MATRIX,
        "y = MatMul(x, w)",
        "m = MatMul(x, w) h = Cast<to = 10>(m) y = Cast<to = 1>(h)",
    ),
    "the then branch": (FLAG, branches(""), branches("", then="Relu(x)")),
    "the else branch": (FLAG, branches(""), branches("", otherwise="Relu(x)")),
    "a branch on values": (VECTOR, branches(BY_SUM), branches(BY_SUM, then="Neg(x)")),
    "a branch on a size": (VECTOR, branches(BY_SIZE), branches(BY_SIZE, then="Neg(x)")),
    "a branch on a mode": ("(float[n] x, int64 mode) => (float[n] y)", branches(BY_MODE), branches(BY_MODE, "Neg(x)")),
    "a branch that the source lacks": (VECTOR, "y = Neg(x)", branches(BY_SIZE)),
    "a sum of the first 8": (SUM, "y = ReduceSum(x)", "s = Slice(x, i0, i8) y = ReduceSum(s)"),
    "a sum of the first 9000": (SUM, "y = ReduceSum(x)", "s = Slice(x, i0, i9000) y = ReduceSum(s)"),
    "a size of 1": ("(float[n, 1] x) => (float[?] y)", "y = Squeeze(x, i1)", "y = Squeeze(x)"),
    "a size that broadcasts": (
        "(float[n] x, float[m] z) => (float[1] y)",
        "s = Add(x, z) y = ReduceMean(s)",
        "s = Add(x, z) t = ReduceSum(s) c = Shape(x) f = Cast<to = 1>(c) y = Div(t, f)",
    ),
    "a row of zeros": (
        MATRIX,
        "n = ReduceL2(x, i1) m = Max(n, tiny) y = Div(x, m)",
        "n = ReduceL2(x, i1) y = Div(x, n)",
    ),
    "a loop that ends early": (
        "(float[n] x, int64 t) => (float[n] y)",
        LOOP.replace("COUNT", "t"),
        "s = Min(t, n77) " + LOOP.replace("COUNT", "s"),
    ),
    "a long axis in one branch": (
        FLAG,
        branches("", then="CumSum(x, n0)"),
        "h = Slice(x, i0, i8) r = Slice(x, i8, end) c = CumSum(h, n0) d = CumSum(r, n0) j = Concat<axis = 0>(c, d) "
        + branches("", then="Identity(j)"),
    ),
    "negative integers": ("(int64[n] x) => (int64[n] y)", "y = Mod(x, k)", "q = Div(x, k) m = Mul(q, k) y = Sub(x, m)"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found(name, tmp_path):
    report = pk.compare(*pair(tmp_path, *FAULTS[name], **WEIGHTS))
    assert report.verdict == "differ", report


@pytest.mark.parametrize("name", FAULTS)
def test_the_lowered_source_agrees(name, tmp_path):
    source, _ = pair(tmp_path, *FAULTS[name], **WEIGHTS)
    report = pk.compare(source, lowered(source))
    assert report.verdict == "agree", report


@pytest.mark.parametrize(("rows", "row"), [(40, 0), (40, 39), (3000, 1717), (200_000, 123_456)])
def test_one_wrong_row_of_a_table(rows, row, tmp_path):
    text, table = "(int64[n] ids) => (float[n, 4] y) { y = Gather(table, ids) }", normal(rows, 4)
    source = write(tmp_path / "a.onnx", text, table=table)
    table[row, 2] += 0.01
    report = pk.compare(source, write(tmp_path / "b.onnx", text, table=table))
    assert report.verdict == "differ" and row in report.feed["ids"]


def test_one_wrong_row_of_a_table_that_is_stored_otherwise(tmp_path):
    header, table = "(int64[n] ids) => (float[n, 4] y)", normal(3000, 4)
    source = write(tmp_path / "a.onnx", header + "{ y = Gather(table, ids) }", table=table)
    text = header + "{ t = Gather<axis = 1>(table, ids) y = Transpose(t) }"
    report = pk.compare(source, write(tmp_path / "b.onnx", text, table=table.T))
    assert report.ok and "ids: all 3000 rows" in str(report)
    table[1717] = 0
    assert pk.compare(source, write(tmp_path / "b.onnx", text, table=table.T)).verdict == "differ"


@pytest.mark.parametrize(
    "positions",
    [
        "s = Shape<end = 1>(x) p = Slice(table, i0, s)",
        "s = Size(x) c = Div(s, n4) r = Range(n0, c, n1) p = Gather(table, r)",
    ],
)
def test_the_last_position_is_reached(positions, tmp_path):
    text = f"(float[n, 4] x) => (float[n, 4] y) {{ {positions} y = Add(x, p) }}"
    weights = {"table": normal(300, 4), "i0": [0], "n0": 0, "n1": 1, "n4": 4}
    source = write(tmp_path / "a.onnx", text, **weights)
    weights["table"][-1] = 0
    report = pk.compare(source, write(tmp_path / "b.onnx", text, **weights))
    assert report.verdict == "differ" and report.inputs == {"x": "float32[300, 4]"}


def test_narrowing_that_overflows_is_traced_to_its_node(tmp_path):
    text = "(int64[n] x) => (int64[n] y) { [scale] m = Mul(x, k) [wrap] y = Mod(m, p) }"
    source = write(tmp_path / "a.onnx", text, k=1000003, p=97)
    narrow = lowered(source, narrow=True)
    report = pk.compare(source, narrow)
    assert report.verdict == "differ" and report.divergence.source == "scale (Mul)"
    worst = report.outputs[0].worst
    assert worst.expected == int(report.feed["x"][worst.index[0]]) * 1000003 % 97 != worst.given
    assert pk.compare(source, narrow, ranges={"x": (-2000, 2000)}).ok


def test_the_row_that_differs_most_is_tried_first(tmp_path):
    text, table = "(int64[2] ids) => (float[2, 4] y) { y = Gather(table, ids) }", normal(50_000, 4)
    source = write(tmp_path / "a.onnx", text, table=table)
    table = np.nextafter(table, np.float32(9))
    assert "too many to try" in pk.compare(source, write(tmp_path / "b.onnx", text, table=table)).notes[0]
    table[31_415] = 0
    assert pk.compare(source, write(tmp_path / "b.onnx", text, table=table)).verdict == "differ"


def test_a_fault_that_shows_only_at_a_later_step(tmp_path):
    def average(decay):
        with pk.Program() as prog:
            mean, x = prog.buffer("mean", np.zeros(4, np.float32)), prog.input("x", [4], "float32")
            prog.output("y", x - mean * decay)
            prog.update(mean, mean + x)
        return prog

    pk.save(average(0.9), tmp_path / "right.onnx")
    assert pk.compare(average(0.9), tmp_path / "right.onnx").ok
    assert pk.compare(average(0.99), tmp_path / "right.onnx").verdict == "differ"


def test_a_default_that_was_built_in(tmp_path):
    source, frozen = pair(tmp_path, "(float[n] x, float k) => (float[n] y)", "y = Mul(x, k)", "y = Add(x, x)", k=2.0)
    assert pk.compare(source, frozen).verdict == "differ"
    assert pk.compare(source, lowered(source)).ok
