import functools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import pirkit as pk
from tests.ir.programs import assert_same, computed, floats


@pk.register_composite("text test/scaled", vjp=lambda g, y, x, **_: g * 2)
def scaled(x, note=None, *, action=abs):
    return x * 2


def everything():
    with pk.Program(seed=-3) as prog:
        x = prog.input('the "x"', ["batch size", 4], "float32")
        w = prog.parameter("w", np.eye(4, dtype="float32"), trainable=False)
        steps = prog.buffer("steps", np.int32(0))
        steps += 1
        h = scaled(pk.dropout(pk.softmax(x @ w)), {"a": [1, 1.0, True, -0.0, "#\n", np.float16, slice(1, None), ...]})
        h[0, ::-2] = floats(np.inf, 1e-30)
        grown = pk.while_loop(lambda y: y.sum() < 9, lambda y: pk.concatenate([y, y]), x[x > 0])
        prog.output("y", pk.cond(steps > 0, lambda: h[1:-1], lambda: pk.scan(lambda c, r: (c + r, c), x[0], x)[1]))
        prog.output("grown", grown)
    return prog


@pytest.mark.parametrize("lowered", [False, True])
def test_a_program_parses_back(lowered):
    prog, feed = everything(), {'the "x"': np.linspace(-1, 1, 16, dtype="float32").reshape(4, 4)}
    if lowered:
        pk.to_prim(prog)
    twin = pk.parse(str(prog))
    assert str(twin) == str(prog)
    assert [op.location for op in twin.walk()] == [op.location for op in prog.walk()]
    with pytest.raises(pk.PirError, match=r"assign prog.state\['w'\]"):
        pk.interpret(twin, feed)
    twin.state.update(prog.state)
    for got, expected in zip(pk.interpret(twin, feed).values(), pk.interpret(prog, feed).values(), strict=True):
        assert_same(got, expected)
    assert twin.state["steps"] == 1


@given(
    st.sampled_from([bool, "int8", "uint64", "int64", "float16", ml_dtypes.bfloat16, "float32", "float64"]),
    hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=12),
)
def test_a_constant_keeps_every_value(dtype, shape):
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 256, (*shape, dtype.itemsize), np.uint8)
    array = raw.view(dtype).reshape(shape)
    got = computed(lambda: pk.constant(array), run=lambda prog, feed: pk.interpret(pk.parse(str(prog)), feed))
    with np.errstate(invalid="ignore"):
        assert got.dtype == dtype
        assert got[array == array].tobytes() == array[array == array].tobytes()
        np.testing.assert_array_equal(got != got, array != array)


WRITTEN = """
program {  # a comment
  input "x" %x: float32[n]
  %y = exp(%x) : float32[n]
  output "y" %y
}
"""


def test_a_program_can_be_written_by_hand():
    assert pk.interpret(pk.parse(WRITTEN), {"x": floats(0)})["y"] == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("exp(", "epx(", "line 4: 'epx' is no primitive.*did you mean 'exp'"),
        ("exp(%x)", "exp(%z)", "line 4: %z is not defined"),
        ("%y = ", "%x = ", "%x is defined twice"),
        (") : float32[n]", ") : float32[2]", r"exp: its results must be \[float32\[n\]\]"),
        ("%x: float32", "%x: float33", "line 3: expected a dtype"),
        ("}", "", "end of the text"),
    ],
)
def test_a_mistake_is_placed(old, new, message):
    with pytest.raises(pk.PirError, match=message):
        pk.parse(WRITTEN.replace(old, new))


@functools.cache
def words_of_everything():
    return tuple(str(everything()).split(" "))


@settings(max_examples=300)
@given(st.randoms(use_true_random=False))
def test_damaged_text_gives_a_valid_program_or_a_pir_error(random):
    words = list(words_of_everything())
    words[random.randrange(len(words))] = random.choice(["", *words])
    try:
        damaged = pk.parse(" ".join(words))
    except pk.PirError:
        return
    assert str(pk.parse(str(damaged))) == str(damaged)


@pytest.mark.parametrize(("calls", "levels"), [(2, 60), (1, 300)])
def test_rules_that_expand_beyond_reach_are_refused(calls, levels):
    lines = []
    for level in range(levels):
        call = "f(%{0}) @" + str(level - 1) if level else "neg(%{0})"
        lines.append(f"rule @{level} {{x=operand(0)}} (%0: float32[]) {{")
        lines += [f"%{i + 1} = {call.format(i)} : float32[]" for i in range(calls)]
        lines += [f"yield %{calls}", "}"]
    with pytest.raises(pk.PirError, match="too much to run"):
        pk.parse("\n".join(lines) + WRITTEN)
