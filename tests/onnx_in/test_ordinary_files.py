"""Files that onnxruntime runs, and that a program with fixed ranks and sizes does not take as a matter of course."""

import copy
import itertools
import re
import shutil

import numpy as np
import onnx
import pytest

import pirkit as pk
from pirkit import onnx_backend
from tests.onnx_in.models import assert_like_onnxruntime, floats, model, read_onnx, session_of
from tests.onnx_out.command_line import lower, pirkit


def compiled(prog, feed):
    return pk.compile(prog)(feed)


def test_two_dims_named_unk_may_differ():
    source = model("(float[unk, unk] x) => (float[] y) { y = Transpose(x) }")
    assert_like_onnxruntime(source, {"x": floats(2, 3)})


@pytest.mark.parametrize(
    "body",
    ["y = Add(x, z)", "s = Shape(z)  y = Expand(x, s)", "s = Shape(x)  y = Expand(z, s)", "y = Squeeze(x, first)"],
)
def test_a_dynamic_size_of_1(body):
    source = model(f"(float[n, 2] x, float[m, 2] z) => (float[] y) {{ {body} }}", first=np.array([0]))
    assert_like_onnxruntime(source, {"x": floats(1, 2), "z": floats(3, 2)})


RANKS = model(
    """(float[n, 2] x, float[m, 2] other) => (float[] y, float[] z, float[] u) {
    s = Squeeze(x)  scaled = Mul(s, w)  y = Softmax<axis = 0>(scaled)
    shape = Shape(other)  rows = Gather(shape, zero)  alone = Equal(rows, one)
    z = If(alone) <
        then_branch = t () => (float[] p) <float[2] b = {1, 2}> { r = Squeeze(other, first)  p = Add(r, b) },
        else_branch = e () => (float[] q) <float[2] b = {3, 4}> { q = Add(other, b) }>
    u = Add(x, other) }""",
    **{"zero": np.array(0), "one": np.array(1), "first": np.array([0]), "w": floats(2)},
)
RANK_FEEDS = [{"x": floats(n, 2), "other": floats(m, 2)} for n, m in [(3, 3), (1, 3), (3, 1), (1, 1), (1, 4), (2, 2)]]


def assert_runs_like(source, run, feeds=RANK_FEEDS):
    for feed in feeds:
        for got, want in zip(run(feed), session_of(source).run(None, feed), strict=True):
            np.testing.assert_allclose(got, want, 1e-5, strict=True)


def test_the_backend_interface_specialises_where_a_size_of_1_changes_a_rank():
    assert_runs_like(RANKS, onnx_backend.prepare(RANKS).run, RANK_FEEDS[:2])


def test_compile_does_so_too_without_the_file_and_on_the_programs_weights(tmp_path):
    source = copy.deepcopy(RANKS)
    onnx.save(copy.deepcopy(source), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    prog = pk.load(tmp_path / "m.onnx").clone()
    shutil.rmtree(tmp_path)
    run = pk.compile(prog)
    assert_runs_like(source, lambda feed: run(feed).values())
    prog.state.update({"w": [5, 6], "b.1": [7, 8]})
    source.graph.initializer[-1].CopyFrom(onnx.numpy_helper.from_array(np.float32([5, 6]), "w"))
    source.graph.node[-2].attribute[1].g.initializer[0].float_data[:] = [7, 8]
    assert_runs_like(source, lambda feed: run(feed).values())


def test_a_weight_that_only_the_other_rank_builds_in_can_be_assigned():
    def source(factor):
        text = """(float[n, 2] x) => (float[] y) { n = Size(x)  f = Cast<to = 1>(n)  least = Mul(f, w)
            s = Squeeze(x)  y = Clip(s, least) }"""
        return model(text, w=np.array(factor, np.float32))

    run = pk.compile(prog := read_onnx(source(2)))
    for factor in (2, 3):
        prog.state["w"] = factor
        assert_runs_like(source(factor), lambda feed: run(feed).values(), [{"x": floats(n, 2)} for n in (1, 2)])


def test_an_edited_program_is_not_replaced_by_its_model():
    prog = read_onnx(RANKS)
    with prog:
        prog.set_result("output", "y", (-pk.Tensor(prog.outputs["y"])).value)
    with pytest.raises(pk.PirError, match="Squeeze names no axes"):
        pk.compile(prog)(RANK_FEEDS[1])


def test_a_size_of_1_at_which_the_model_itself_fails():
    source = model("(float[n, 2] x) => (float[] y) { s = Squeeze(x)  [turn] y = Transpose<perm = [1, 0]>(s) }")
    with pytest.raises(pk.PirError, match="turn"):
        pk.compile(read_onnx(source))({"x": floats(1, 2)})


@pytest.mark.parametrize("command", ["run", "profile"])
def test_commands_take_the_rank_that_their_inputs_give(command, tmp_path):
    onnx.save(RANKS, tmp_path / "m.onnx")
    np.savez(tmp_path / "feed.npz", **RANK_FEEDS[3])
    status, printed = pirkit(f"{command} {tmp_path}/m.onnx --input {tmp_path}/feed.npz")
    assert status == 0 and (command != "run" or "y: float32[2]" in printed), printed


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_a_dynamic_axis_that_is_shorter_than_its_window(pool):
    op = f"{pool}<kernel_shape = [3], strides = [3]>"
    source = model(f"(float[n, 2, w] x) => (float[] y) {{ h = {op}(x)  y = {op}(h) }}")
    run = pk.compile(read_onnx(source))
    assert_runs_like(source, lambda feed: run(feed).values(), [{"x": floats(2, 2, width)} for width in (10, 7, 2)])


@pytest.mark.parametrize("pool", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1,", "LpPool<p = 3,"])
@pytest.mark.parametrize(
    "window",
    [
        "kernel_shape = [3, 2]",
        "kernel_shape = [4, 2], pads = [1, 0, 0, 1]",
        "kernel_shape = [2, 2], dilations = [2, 1]",
    ],
)
def test_a_window_a_little_larger_than_its_input(pool, window):
    outputs = "y, i" if pool == "MaxPool<" else "y"
    declared = "float[] y, int64[] i" if pool == "MaxPool<" else "float[] y"
    text = f"(float[n, 2, 2, w] x) => ({declared}) {{ {outputs} = {pool} {window}, strides = [3, 3]>(x) }}"
    assert_like_onnxruntime(model(text, 19), *({"x": floats(2, 2, 2, width)} for width in (5, 6, 7)))


@pytest.mark.parametrize("pads", [[0, 0], [1, 0], [2, 1]])
@pytest.mark.parametrize("counts_pads", [0, 1])
def test_the_overhang_of_a_dilated_window_is_no_padding(pads, counts_pads):
    window = f"kernel_shape = [3], dilations = [2], strides = [4], pads = {pads}, ceil_mode = 1"
    text = f"(float[1, 2, w] x) => (float[] y) {{ y = AveragePool<{window}, count_include_pad = {counts_pads}>(x) }}"
    assert_like_onnxruntime(model(text, 19), *({"x": floats(1, 2, width)} for width in range(5, 12)))


@pytest.mark.parametrize("op", ["Conv<", "ConvTranspose<output_padding = [1, 0, 0, 0],"])
def test_four_spatial_axes(op):
    text = f"""(float[n, 4, 3, 2, 3, 4] x) => (float[] y) {{
        y = {op} group = 2, strides = [2, 1, 1, 2], pads = [1, 0, 0, 1, 0, 0, 1, 0]>(x, w, b) }}"""
    source = model(text, w=floats(4, 2, 2, 1, 2, 2) / 8, b=floats(4))
    assert_like_onnxruntime(source, {"x": floats(2, 4, 3, 2, 3, 4)})


def test_the_saved_statistics_of_a_batch():
    text = "(float[3, 2, 4] x) => (float[] a, float[] b) { y, m, v, a, b = BatchNormalization(x, s, t, mean, var) }"
    factors = {name: np.float32([1, 2]) for name in ("s", "t", "mean", "var")}
    assert_like_onnxruntime(model(text, 9, **factors), {"x": floats(3, 2, 4)})


@pytest.mark.parametrize("coordinates", ["half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners"])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_breaks_ties_as_onnxruntime_does(coordinates, rounding):
    op = f'Resize<coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}">'
    feeds = [{"x": np.arange(size, dtype=np.float32)} for size in (14, 50, 4099)]
    given = [
        (", s", np.float32([0.6])),
        (", s", np.float32([0.75])),
        (", s", np.float32([3])),
        (", , s", np.array([46])),
    ]
    for (inputs, s), size in itertools.product(given, ("n", 14)):
        source = model(f"(float[{size}] x) => (float[] y) {{ y = {op}(x, {inputs}) }}", 19, s=s)
        assert_like_onnxruntime(source, *(feed for feed in feeds if size in ("n", len(feed["x"]))))


def test_a_lowered_nearest_resize_keeps_its_ties(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    op = 'Resize<coordinate_transformation_mode = "half_pixel_symmetric", nearest_mode = "ceil">'
    source = model(f"(float[n] x) => (float[m] y) {{ y = {op}(x, , s) }}", 19, s=np.float32([0.6]))
    assert "Resize" not in lower(source, feeds=[{"x": np.arange(4099, dtype=np.float32)}]).ops


FROM_SHAPE = """(float[1, 2, h, w] x, float[a, b] like) => (float[] y) {{
    shape = Shape(x)  have = Slice(shape, two, four)  wanted = Shape(like)
    old = Cast<to = 1>(have)  new = Cast<to = 1>(wanted)  ratios = Div(new, old)
    scales = Concat<axis = 0>(ones, ratios)
    y = {} }}"""
PAIRS = [((5, 7), (11, 9)), ((14, 9), (46, 4)), ((6, 6), (6, 12)), ((9, 8), (3, 3))]


@pytest.mark.parametrize(
    ("opset", "op"),
    [
        (10, "Resize(x, scales)"),
        (10, 'Resize<mode = "linear">(x, scales)'),
        (19, "Resize(x, , scales)"),
        (19, 'Resize<mode = "linear">(x, , scales)'),
        (19, 'Resize<mode = "cubic", coordinate_transformation_mode = "half_pixel_symmetric">(x, , scales)'),
        (19, 'Resize<mode = "linear", antialias = 1, exclude_outside = 1>(x, , scales)'),
        (19, 'Resize<axes = [2, 3], keep_aspect_ratio_policy = "not_larger">(x, , , wanted)'),
        (19, 'Resize<mode = "linear", axes = [2, 3], keep_aspect_ratio_policy = "not_smaller">(x, , , wanted)'),
    ],
)
def test_scales_that_only_a_run_knows(opset, op):
    source = model(FROM_SHAPE.format(op), opset, two=np.array([2]), four=np.array([4]), ones=np.ones(2, np.float32))
    feeds = [{"x": floats(1, 2, *old) / 8, "like": floats(*new)} for old, new in PAIRS]
    assert assert_like_onnxruntime(source, *feeds).outputs["y"].shape[:2] == (1, 2)
    if op.startswith('Resize<mode = "linear">(x, ,'):
        assert_like_onnxruntime(source, *feeds, run=compiled)


def looped(step, after, start="SequenceEmpty<dtype = 1>()"):
    """A loop over the rows of `x`, in which `step` makes the sequence `longer` of `so_far`, `row` and `rows`."""
    text = f"""(float[n, 3] x) => (float[] y) {{
        shape = Shape(x)  count = Gather(shape, zero)  start = {start}
        built = Loop(count, , start) <body = b (int64 i, bool c, seq(float) so_far) => (bool d, seq(float) longer) {{
            d = Identity(c)  row = Gather(x, i)  next = Add(i, one)  end = Unsqueeze(next, first)
            rows = Slice(x, first, end)
            {step} }}>
        {after} }}"""
    return model(text, zero=np.array(0), one=np.array(1), last=np.array(-1), first=np.array([0]))


JOINED = "y = ConcatFromSequence<axis = 0>(built)"
LOOPS = {
    "stacked": looped("longer = SequenceInsert(so_far, row)", "y = ConcatFromSequence<axis = -1, new_axis = 1>(built)"),
    "of growing tensors": looped("longer = SequenceInsert(so_far, rows)", JOINED),
    "joined on an inner axis": looped(
        "t = Transpose(rows)  longer = SequenceInsert(so_far, t)", "y = ConcatFromSequence<axis = 1>(built)"
    ),
    "in reverse": looped("longer = SequenceInsert(so_far, rows, zero)", JOINED),
    "that it reads": looped(
        "e = SequenceAt(so_far, last)  s = Add(e, row)  longer = SequenceInsert(so_far, s)",
        "shorter = SequenceErase(built, zero)  y = ConcatFromSequence<axis = 1>(shorter)",
        "SequenceConstruct(x)",
    ),
    "counted and indexed": looped(
        "longer = SequenceInsert(so_far, rows)",
        "k = SequenceLength(built)  j = Sub(k, one)  y = SequenceAt(built, j)",
    ),
    "under a condition": looped(
        """r = Gather(row, zero)  f = Cast<to = 1>(zero)  big = Greater(r, f)  is_first = Equal(i, zero)
        takes = Or(big, is_first)
        longer = If(takes) <then_branch = t () => (seq(float) p) { p = SequenceInsert(so_far, row) },
                            else_branch = e () => (seq(float) q) { q = Identity(so_far) }>""",
        JOINED,
    ),
    "that is mapped": looped(
        "longer = SequenceInsert(so_far, rows)",
        """sums, flipped = SequenceMap<body = each (float[?, 3] p, float[n, 3] q, float[?, 3] r)
            => (float[] s, float[] f) { t = Transpose(q)  s = MatMul(p, t)  f = Transpose(r) }>(built, x, built)
        a = ConcatFromSequence<axis = 0>(sums)  b = ConcatFromSequence<axis = 1>(flipped)  y = MatMul(b, a)""",
    ),
    "from a split": looped(
        """t = Transpose(x)  parts = SplitToSequence<axis = 1, keepdims = 0>(t)  e = SequenceAt(parts, i)
        longer = SequenceInsert(so_far, e)""",
        JOINED,
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_sequence_that_a_loop_of_dynamic_length_builds(name):
    assert_like_onnxruntime(LOOPS[name], *({"x": floats(rows, 3)} for rows in (1, 2, 7)))


def test_such_a_sequence_compiles_and_lowers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = onnx.ModelProto.FromString(LOOPS["joined on an inner axis"].SerializeToString())
    assert_like_onnxruntime(source, {"x": floats(4, 3)}, run=compiled)
    for _ in range(2):
        source.graph.output[0].type.tensor_type.shape.dim.add()
    lower(source)


@pytest.mark.parametrize(("sizes", "value"), [("int64 s", 2), ("int64[k] s", [1, 0, 4])])
def test_a_split_into_parts_that_only_a_run_knows(sizes, value):
    text = f"""(float[2, n, 3] x, {sizes}, int64 i) => (float[] y, float[] z) {{
        parts = SplitToSequence<axis = 1>(x, s)  y = SequenceAt(parts, i)  z = ConcatFromSequence<axis = 1>(parts) }}"""
    assert_like_onnxruntime(model(text), *({"x": floats(2, 5, 3), "s": value, "i": i} for i in (0, 1, -1)))


@pytest.mark.parametrize(
    ("source", "rows", "cause"),
    [
        (LOOPS["of growing tensors"], 0, "must not be empty"),
        (looped("longer = SequenceInsert(so_far, rows)", "y = ConcatFromSequence<axis = 1>(built)"), 2, "difference"),
        (looped("longer = SequenceInsert(so_far, rows)", "y = SequenceAt(built, count)"), 2, "position in a sequence"),
    ],
)
def test_a_misused_sequence_is_an_error(source, rows, cause):
    with pytest.raises(pk.PirError, match=cause):
        pk.interpret(read_onnx(source), {"x": floats(rows, 3)})


@pytest.mark.parametrize("directions", ["0, 0", "1, 0"])
def test_a_scan_of_sequences_with_their_own_lengths(directions):
    text = f"""(int64[b] lengths, float[b, 2] start, float[b, n, 2] x, float[b, n, 2] z) => (float[] last, float[] y) {{
        last, y = Scan<num_scan_inputs = 2, directions = [{directions}],
            body = step (float[2] s, float[2] p, float[2] q) => (float[2] t, float[2] u) {{
                m = Mul(s, p)  t = Add(m, q)  u = Neg(t) }}>(lengths, start, x, z) }}"""
    feed = {"lengths": [4, 1, 2], "start": floats(3, 2), "x": floats(3, 4, 2), "z": floats(3, 4, 2) + 1}
    prog = assert_like_onnxruntime(model(text, 8), feed)
    with pytest.raises(pk.PirError, match="sequence_lens"):
        pk.interpret(prog, feed | {"lengths": [5, 1, 2]})


@pytest.mark.parametrize(("declared", "line"), [("<float[n] h>", "= foreign("), ("", "h = custom.Mystery(x)")])
def test_show_opens_a_model_with_an_unknown_op(tmp_path, declared, line):
    text = f"(float[n] x) => (float[n] y) {declared} {{ h = custom.Mystery(x)  y = Relu(h) }}"
    onnx.save(model(text), path := tmp_path / "model.onnx")
    status, printed = pirkit(f"show {path}")
    assert status == 0 and line in printed and "Mystery of the domain custom" in printed
    status, printed = pirkit(f"show {path} --summary")
    assert status == 0 and line not in printed and "1 relu" in printed.lower()
    status, printed = pirkit(f"show {path} --html {tmp_path}/page.html --dot {tmp_path}/graph.dot")
    assert status == 0 and line not in printed
    page, graph = ((tmp_path / name).read_text() for name in ("page.html", "graph.dot"))
    assert "Mystery" in page and ("Fused kernels" if declared else "Unknown ops") in page
    assert re.findall(r"n(\d) -> n(\d)", graph) == [("0", "1"), ("1", "2"), ("2", "3")]


def test_a_check_finds_that_a_mask_covers_the_cache_and_the_new_tokens():
    source = model(
        """(float[b, new] x, int64[b, total] mask, float[b, past] cache) => (float[] y) {
        all = Concat<axis = 1>(cache, x)  shape = Shape(all)  length = Gather(shape, one)
        places = Range(zero, length, one)
        flat = Reshape(mask, any)  whole = Shape(mask)  total = Gather(whole, one)  batch = Gather(whole, zero)
        rows = Range(zero, batch, one)  column = Unsqueeze(rows, any)  starts = Mul(column, total)
        at = Add(starts, places)  kept = Gather(flat, at)  factor = Cast<to = 1>(kept)  y = Mul(all, factor) }""",
        **{"zero": np.array(0), "one": np.array(1), "any": np.array([-1])},
    )
    report = pk.compare(read_onnx(source), read_onnx(source))
    assert report.verdict == "agree" and len({trial.feed["mask"].shape[1] for trial in report.trials}) > 3


CONTAINERS = model(
    """(seq(float[?, 2]) parts, optional(float[2]) shift) => (seq(float) more, seq(float) pair, float[] y) {
    all = ConcatFromSequence<axis = 0>(parts)  more = SequenceInsert(parts, all)  has = OptionalHasElement(shift)
    y = If(has) <then_branch = t () => (float[] p) { s = OptionalGetElement(shift)  p = Add(all, s) },
                 else_branch = e () => (float[] q) { q = Neg(all) }>
    pair = SequenceConstruct(all, y) }"""
)


@pytest.mark.parametrize(("bound", "run"), [((), compiled), (("shift",), pk.interpret), (("parts",), pk.interpret)])
def test_sequences_and_optionals_at_the_edges_of_a_program(bound, run, tmp_path):
    onnx.save(CONTAINERS, tmp_path / "m.onnx")
    feed = {"parts": [floats(3, 2), floats(0, 2), floats(1, 2)], "shift": None if "shift" in bound else floats(2)}
    pk.save(pk.load(tmp_path / "m.onnx", {name: feed[name] for name in bound}), tmp_path / "m.pir")
    given = run(pk.load(tmp_path / "m.pir"), {name: x for name, x in feed.items() if name not in bound})
    more, pair, y = session_of(CONTAINERS).run(None, feed)
    expected = {"more.elements": np.concatenate(more).ravel(), "more.shapes": np.array([x.shape for x in more])}
    expected = {f"more[{i}]": x for i, x in enumerate(more)} if "parts" in bound else expected
    expected |= {"pair[0]": pair[0], "pair[1]": pair[1], "y": y}
    assert list(given) == list(expected)
    for name, want in expected.items():
        np.testing.assert_array_equal(given[name], want, strict=True)


@pytest.mark.parametrize(("parts", "cause"), [(floats(3, 2), "takes a list"), ([floats(2)], "must have rank 2")])
def test_a_sequence_that_is_fed_wrongly(parts, cause):
    with pytest.raises(pk.PirError, match=cause):
        pk.interpret(read_onnx(CONTAINERS, lengths={}), {"parts": parts, "shift": floats(2)})
