"""What must agree with the interpreter. Each check takes a Case, and raises if it finds a fault."""

import itertools
import random
import tempfile
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime

import pirkit as pk
from passes.checkpoints import Costs, recomputing_variants
from passes.legalize.diagnostics import TargetError
from passes.window_writes import merge_window_writes
from pir import dims, dtypes
from pir.errors import UnsupportedError
from pir.interpreter import run_observed
from pirkit.backend.preparation import lowered_copy
from tests.fuzz.generator import Generator
from tests.onnx_out.exporting import exported, with_key
from tests.raising.raising import only_built_in_rules

_TOLERANCES = {dtypes.BFLOAT16: 3e-2, dtypes.FLOAT16: 4e-3, dtypes.FLOAT32: 2e-5, dtypes.FLOAT64: 1e-12}


class NotApplicableError(Exception):
    """The check has nothing to say about this program, which is then not counted."""


class Case:
    def __init__(self, recipe):
        self.recipe, self.built = recipe, Generator(recipe)
        self.program, self.feeds = self.built.program, self.built.feeds

    def runs(self, prog, run=None):
        """The outputs and the updated state after each feed in turn."""
        run = run or (lambda feed: pk.interpret(prog, feed))
        return [run(feed) | {f"{name}.next": prog.state[name] for name in prog.updates} for feed in self.feeds]

    @cached_property
    def expected(self):
        return self.runs(self.program.clone())

    @cached_property
    def lowered(self):
        pk.to_prim(prog := self.program.clone())
        return prog

    @cached_property
    def tolerance(self):
        """That of the coarsest dtype on the way."""
        used = {value.dtype for op in self.program.walk() for value in op.results}
        return max(_TOLERANCES.get(dtype, 0) for dtype in used | {dtypes.FLOAT64})

    def assert_identical(self, prog, expected=None):
        """Every bit is the same, but for those of a NaN."""
        pk.verify(prog)
        for actual, wanted in zip(self.runs(prog), expected or self.expected, strict=True):
            for name, got, right in _pairs(actual, wanted):
                if got.tobytes() != right.tobytes():
                    np.testing.assert_array_equal(_comparable(got), _comparable(right), name)
                    signs = (np.signbit(_comparable(array)) & (array == array) for array in (got, right))
                    np.testing.assert_array_equal(*signs, f"the signs of {name}")

    def assert_agrees(self, actual, wanted, rounded=None):
        """The values are the same, or close if they were rounded."""
        for name, got, right in _pairs(actual, wanted):
            got, right = _comparable(got), _comparable(right)
            if name in (self.built.rounded_outputs if rounded is None else rounded):
                scale = np.abs(right[np.isfinite(right)]).max(initial=1)
                np.testing.assert_allclose(got, right, 0, self.tolerance * scale, err_msg=name)
            else:
                np.testing.assert_array_equal(got, right, name)


def _comparable(array):
    return array.astype(float) if array.dtype in dtypes.FLOATS else array


def _pairs(actual, wanted):
    assert list(actual) == list(wanted)
    for name, right in wanted.items():
        assert (actual[name].dtype, actual[name].shape) == (right.dtype, right.shape), name
        yield name, actual[name], right


def _edited(prog, *passes):
    prog = prog.clone()
    for edit in passes:
        edit(prog)
    return prog


def _needs(condition):
    if not condition:
        raise NotApplicableError


def types(case):
    """What the interpreter gives has the types that were inferred."""
    pk.verify(case.program)
    for sizes, outputs in zip(case.built.runs, case.expected, strict=True):
        for name, value in case.program.outputs.items():
            assert (outputs[name].dtype, outputs[name].ndim) == (value.dtype, value.ndim)
            if value.type.symbols <= sizes.keys():
                assert outputs[name].shape == tuple(dims.evaluate(dim, sizes) for dim in value.shape)


def to_prim(case):
    assert set(case.lowered.op_counts()) <= pk.PRIMITIVES
    case.assert_identical(case.lowered.clone())


def simplify(case):
    case.assert_identical(_edited(case.program, pk.simplify))


def prune(case):
    dropped = list(case.program.outputs)[::2][1:]
    kept = [name for name in case.program.outputs if name not in dropped]
    prog = _edited(case.program, lambda prog: pk.prune(prog, kept, keep_state=False))
    case.assert_identical(prog, [{name: run[name] for name in run if name not in dropped} for run in case.expected])


def pipeline(case):
    case.assert_identical(_edited(case.lowered, pk.simplify, pk.prune))


def raising(case):
    _needs(case.recipe.exact)
    prog = case.lowered.clone() if case.recipe.variant % 2 else _edited(case.lowered, pk.simplify)
    with only_built_in_rules():
        _needs(pk.to_composite(prog).raised)
    pk.verify(prog)
    for actual, wanted in zip(case.runs(prog), case.expected, strict=True):
        case.assert_agrees(actual, wanted)


def window_writes(case):
    _needs(any(op.name in ("update_slice", "scatter") for op in case.lowered.walk()))
    case.assert_identical(_edited(case.lowered, lambda prog: merge_window_writes(prog.entry)))


def text(case):
    prog = case.lowered if case.recipe.variant % 2 else case.program
    parsed = pk.parse(written := str(prog))
    assert str(parsed) == written
    parsed.state.update(prog.state)
    case.assert_identical(parsed)


def pir_file(case):
    with tempfile.TemporaryDirectory() as folder:
        pk.save(case.lowered if case.recipe.variant % 2 else case.program, Path(folder, "fuzz.pir"))
        case.assert_identical(pk.load(Path(folder, "fuzz.pir")))


def _with_gradients(prog):
    with prog.clone() as twin:
        sources = [x for x in (*twin.inputs.values(), *twin.parameters.values()) if x.dtype in dtypes.FLOATS]
        try:
            gradients = pk.grad([y for y in twin.outputs.values() if y.dtype in dtypes.FLOATS], sources)
        except UnsupportedError as error:
            _needs("max_iterations" not in str(error))
            raise
        for number, gradient in enumerate(gradients):
            twin.output(f"gradient{number}", gradient)
    pk.verify(twin)
    return twin


def gradients(case):
    """They are the same before and after lowering and simplifying, and with and without `recompute`."""
    _needs(case.recipe.exact and not case.recipe.extremes)
    _needs(any(y.dtype in dtypes.FLOATS for y in case.program.outputs.values()))
    plain = Generator(case.recipe, recompute=lambda function, x: function(x)).program
    first, second = (case.runs(_with_gradients(prog)) for prog in (plain, _edited(case.lowered, pk.simplify)))
    for actual, wanted in zip(second, first, strict=True):
        _needs(all(np.isfinite(_comparable(array)).all() for array in wanted.values()))
        case.assert_agrees(actual, wanted, [name for name in wanted if wanted[name].dtype in dtypes.FLOATS])


def checkpoints(case):
    _needs(any(step.move == "gradient" for step in case.recipe.steps))
    costs = Costs(memory=lambda value: 1 + 8 * value.ndim, work=lambda op: 1)
    variants = list(itertools.islice(recomputing_variants(lowered_copy(case.program.clone()), costs), 2))
    _needs(variants)
    for variant in variants:
        case.assert_identical(variant.clone())


def compiled(case):
    _needs(case.recipe.exact)
    prog, fed = case.program.clone(), [{name: x.tobytes() for name, x in feed.items()} for feed in case.feeds]
    for actual, wanted in zip(case.runs(prog, pk.compile(prog, threads=2)), case.expected, strict=True):
        case.assert_agrees(actual, wanted)
    assert fed == [{name: x.tobytes() for name, x in feed.items()} for feed in case.feeds], "an input was overwritten"
    for name in prog.state.keys() - prog.updates.keys():
        assert prog.state[name].tobytes() == case.program.state[name].tobytes(), f"{name} was changed"


def onnx(case):
    _needs(case.recipe.exact and not case.recipe.extremes)
    _export(case, opset=[None, None, 14, 21][case.recipe.variant % 4])


def onnx_target(case):
    _needs(case.recipe.exact and not case.recipe.extremes)
    rng = random.Random(case.recipe.variant)
    _export(case, target=_CORE + [op_type for op_type in _OPTIONAL if rng.random() < 0.75])


_CORE = ["Add", "Mul", "Div", "Cast", "Shape", "Reshape", "Concat", "Gather", "Less", "Exp", "Log", "Where", "Loop"]
_OPTIONAL = [
    "Sub", "Neg", "Max", "Min", "Abs", "Relu", "Clip", "Equal", "Greater", "Not", "And", "Or", "Xor", "Tanh", "Erf",
    "Sigmoid", "Transpose", "Slice", "Pad", "Expand", "Tile", "ConstantOfShape", "Range", "Squeeze", "Unsqueeze",
    "MatMul", "Conv", "CumSum", "ReduceSum", "ReduceMax", "ReduceMin", "ScatterElements", "ScatterND", "Floor", "Pow",
    "GatherElements", "GatherND", "Mod", "Identity", "If", "Scan", "TopK", "NonZero", "Sqrt", "Sin", "Round",
]  # fmt: skip


def _export(case, **options):
    _needs(case.program.outputs and all(x.dtype != dtypes.BFLOAT16 for x in case.program.entry.arguments))
    try:
        model = exported(case.program, **options)
    except TargetError:
        _needs(not any(options.values()))
        raise
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        raise NotApplicableError from None
    for feed in case.feeds:
        wanted = _finite_run(prog := case.program.clone(), feed)
        wanted |= {f"{name}.next": prog.state[name] for name in prog.updates}
        actual = dict(
            zip(
                (output.name for output in session.get_outputs()),
                session.run(None, with_key(feed, model, case.program)),
                strict=True,
            )
        )
        case.assert_agrees(actual, wanted)


def _finite_run(prog, feed):
    def observe(op, arrays):
        _needs(all(x.dtype != dtypes.BFLOAT16 and np.isfinite(x).all() for x in arrays))

    return run_observed(prog, feed, observe)


PASSES = [types, to_prim, simplify, prune, pipeline, window_writes, text, pir_file, gradients, checkpoints]
EXPORTS = [onnx, onnx_target]
