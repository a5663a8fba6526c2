"""One side of a comparison: a model, and what runs it."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
from onnx import ModelProto, ValueInfoProto

from pir import PirError, Program, dims, dtypes
from pir.dtypes import Array
from pir.errors import FormatError, UnsupportedError
from pir.feed import as_array
from pir.interpreter import Interceptor, Observer, run_observed
from pir.state import key_from_seed
from pir.types import TensorType
from pirkit.check.arithmetic import as_written
from pirkit.check.encoded_inputs import encoded_type, has_strings
from pirkit.check.onnx_file import OnnxFile
from pirkit.check.session import Refused, Session, installed_runtime
from pirkit.formats import read_model
from pirkit.formats.detection import detect_format
from pirkit.formats.exporting import NEXT, RANDOM_KEY
from pirkit.formats.onnx_import import import_onnx
from pirkit.formats.onnx_import.inputs import fed_inputs, input_dtype
from pirkit.formats.onnx_import.ranks import input_ranks, tensor_type_in, with_rank
from pirkit.formats.onnx_import.tensors import ELEMENT_TYPES
from pirkit.formats.onnx_nodes import PRODUCER
from pirkit.system import trim_heap

INTERPRETER = "pirkit's interpreter"

RANDOM_OPS = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}

_MANY_WEIGHTS = 1 << 25


class Backend(Protocol):
    """What runs a model in place of onnxruntime or the interpreter."""

    name: str

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]: ...


class Model:
    """An ONNX model runs in onnxruntime if that is installed and able to. Anything else runs on the interpreter."""

    def __init__(
        self,
        source: Program | Path | ModelProto | OnnxFile,
        *,
        program: Program | None = None,
        constants: Mapping[str, Array] | None = None,
        ranks: Mapping[str, int] | None = None,
        backend: Backend | None = None,
        name: str = "the model",
        is_part: bool = False,
    ) -> None:
        """`program` is the source's, if it has been read already, and is taken over. `constants` binds inputs.

        A part of a model holds the weights that lie in a file only while it runs.
        """
        self.path = source if isinstance(source, Path) else None
        self.name = self.path.name if self.path else name
        self.constants, self.backend = dict(constants or {}), backend
        self.notes: list[str] = []
        self.file = _onnx_file(source)
        self._ranks = input_ranks(self.file.model.graph, ranks or {}) if self.file else dict(ranks or {})
        self._is_part = is_part
        self._stored = self.file.stored_weights() if self.file and (is_part or self.is_large) else {}
        self._program = source.clone() if isinstance(source, Program) else program  # leave the caller's state alone
        self._unreadable: UnsupportedError | None = None
        self._session: Session | None = None
        self.in_onnxruntime = bool(self.file and not backend and self._opens())
        self.runner = backend.name if backend else self._session.name if self._session else INTERPRETER
        if self.constants:
            self.readable_program()  # reading checks them

    def program(self) -> Program:
        if self._unreadable:
            raise self._unreadable
        if self._program is None:
            try:
                if self.path:
                    self._program = read_model(self.path, self.constants, keep_unknown=True, ranks=self._ranks)
                else:
                    assert self.file
                    self._program = import_onnx(self.file.whole(), self.constants, keep_unknown=True).program
            except UnsupportedError as error:
                self._unreadable = error
                raise
        return self._program

    def readable_program(self) -> Program | None:
        """None for a model that only its runtime can read."""
        try:
            return self.program()
        except (UnsupportedError, FormatError) as error:
            if not (self.in_onnxruntime or (self.file and self.backend)):
                raise
            self._unreadable = UnsupportedError(*error.args)
            return None

    @functools.cached_property
    def inputs(self) -> dict[str, TensorType]:
        """Those that a run must be given."""
        if self.file is None:
            return {name: value.type for name, value in self.program().inputs.items()}
        bound = {*self.constants, *([RANDOM_KEY] if self._has_key_input else [])}
        fed = (value for value in fed_inputs(self.file.model) if value.name not in bound)
        return {value.name: encoded_type(with_rank(value, self._ranks.get(value.name))) for value in fed}

    @functools.cached_property
    def optional_inputs(self) -> dict[str, TensorType]:
        """Those that have a default."""
        if self.file is None:
            program = self.program()
            return {name: value.type for name, value in {**program.parameters, **program.buffers}.items()}
        declared = (value for value in self.file.model.graph.input if value.name not in self.inputs)
        return {x.name: encoded_type(x) for x in declared if x.type.tensor_type.elem_type in ELEMENT_TYPES}

    @property
    def unranked_inputs(self) -> list[str]:
        return self._inputs_where(lambda x: not (tensor_type_in(x.type).HasField("shape") or x.name in self._ranks))

    @functools.cached_property
    def string_inputs(self) -> list[str]:
        return self._inputs_where(has_strings)

    @functools.cached_property
    def omissible_inputs(self) -> list[str]:
        """Those of ONNX's optional type, which are empty unless they are fed."""
        return self._inputs_where(lambda x: x.type.HasField("optional_type"))

    def check_none_is_empty(self, feed: Mapping[str, Array]) -> None:
        """A part of a model is fed tensors alone."""
        if empty := [name for name in self.omissible_inputs if name not in feed]:
            raise UnsupportedError(f"the input {empty[0]!r} is empty")

    def _inputs_where(self, condition: Callable[[ValueInfoProto], bool]) -> list[str]:
        declared = self.file.model.graph.input if self.file else ()
        return [value.name for value in declared if value.name in self.inputs and condition(value)]

    def may_be_fed(self, name: str) -> bool:
        """Whether users may replace this one of the optional inputs, and have not."""
        is_open = name not in self.constants and name != RANDOM_KEY
        return is_open and (self.file is not None or name in self.program().feedable)

    def default(self, name: str) -> Array:
        if self.file is None:
            return self.program().state[name]
        return self.file.array(next(tensor for tensor in self.file.model.graph.initializer if tensor.name == name))

    @property
    def is_written_by_pirkit(self) -> bool:
        return self.file is None or self.file.model.producer_name == PRODUCER

    @functools.cached_property
    def draws_freely(self) -> bool:
        """Whether its runtime draws random numbers that no key decides."""
        if self.file is None or self._has_key_input or self.runner == INTERPRETER:
            return False
        if any(node.op_type in RANDOM_OPS for node in self.file.nodes()):
            return True
        may_train = any(node.op_type == "Dropout" and len(node.input) > 2 for node in self.file.nodes())
        return may_train and _has_draws(self.readable_program())

    @property
    def is_random(self) -> bool:
        if self.file and self.runner != INTERPRETER:
            return self.draws_freely or self._has_key_input
        return _has_draws(self.program())

    @functools.cached_property
    def weight_count(self) -> int:
        if self.file:
            return sum(math.prod(tensor.dims) for tensor in self.file.model.graph.initializer)
        return sum(dims.evaluate(each.size, {}) for each in self.optional_inputs.values())

    @property
    def is_large(self) -> bool:
        return self.weight_count > _MANY_WEIGHTS

    def weights_like(self, array: Array) -> Iterator[Array]:
        """The weights of this shape and dtype."""
        if self.file is None:
            wanted = TensorType(array.dtype, array.shape)
            yield from (self.program().state[name] for name, each in self.optional_inputs.items() if each == wanted)
            return
        for tensor in self.file.model.graph.initializer:
            is_alike = tensor.data_type in ELEMENT_TYPES and ELEMENT_TYPES[tensor.data_type] == array.dtype
            if is_alike and tuple(tensor.dims) == array.shape:
                yield self.file.array(tensor)

    def run(self, feed: Mapping[str, Array], seed: int = 0) -> dict[str, Array]:
        """The outputs, and the new value of each updated parameter or buffer, named as in an exported model.

        `seed` decides the random numbers, unless the model draws freely.
        """
        if self.backend:
            return self.backend.run(self.whole_feed(feed, seed))
        if not self.in_onnxruntime:
            return self.interpret(feed, seed=seed)
        assert self.file
        self._forget_weights()
        self._session = self._session or Session(self.file, self.name)
        outputs = self._session.run(self.whole_feed(feed, seed))
        if self._is_part:
            self.release()
        return outputs

    def interpret(
        self,
        feed: Mapping[str, Array],
        intercept: Interceptor = as_written,
        observe: Observer | None = None,
        seed: int = 0,
    ) -> dict[str, Array]:
        """`run` on the interpreter."""
        program, feed = self.program(), {**self._key(seed), **feed}
        defaults = {name: array for name, array in feed.items() if name in program.state and name not in program.inputs}
        if defaults or program.updates:
            program = program.clone()
            program.state.update(defaults)
        program.state.restart_random(seed)
        outputs = run_observed(program, {x: feed[x] for x in feed if x not in defaults}, observe, intercept)
        return {name + NEXT: program.state[name] for name in program.updates} | outputs

    def values(self, feed: Mapping[str, Array], names: Iterable[str]) -> dict[str, Array]:
        """The outputs of an ONNX model in onnxruntime, and these tensors of its main graph."""
        assert self.file
        model = copy.deepcopy(self.file.model)
        returned = {output.name for output in model.graph.output}
        model.graph.output.extend(ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in returned)
        self.close()
        return Session(self.file.edited(model), self.name).run(self.whole_feed(feed))

    def whole_feed(self, feed: Mapping[str, Array], seed: int = 0) -> dict[str, Array]:
        """`feed`, with the constants and the random key that the ONNX file takes."""
        types = self.optional_inputs if self.file else {}
        bound = {
            x: as_array(self.constants[x], types[x].dtype, f"constant {x!r}") for x in self.constants if x in types
        }
        return {**self._key(seed), **bound, **feed}

    def leave_onnxruntime(self, failure: PirError) -> bool:
        """Run on the interpreter from now on, if pirkit can: some kernels lack a feature, and say so only when run."""
        prog = self.readable_program() if self.in_onnxruntime else None
        if prog is None or "foreign" in prog.op_counts():
            return False
        self.notes.append(str(failure))
        self.in_onnxruntime, self.runner, self._session = False, INTERPRETER, None
        self.__dict__.pop("draws_freely", None)
        return True

    def close(self) -> None:
        """Give back onnxruntime's memory until the next run."""
        self._session = None

    def release(self) -> None:
        """Leave a large model's weights in their file until the next run. Each runtime may hold them twice."""
        if self._stored:
            self.close()
            self._forget_weights()

    def _forget_weights(self) -> None:
        if not self._stored:
            return
        if prog := self._program:
            read = {name: value.type for name, value in prog.parameters.items() if name not in self.constants}
            prog.state.hold({name: (None, x) for name, x in self._stored.items() if read.get(name) == x.type})
        trim_heap()

    @functools.cached_property
    def _has_key_input(self) -> bool:
        inputs = self.file.model.graph.input if self.file and self.is_written_by_pirkit else ()
        return any(value.name == RANDOM_KEY and input_dtype(value) == dtypes.UINT64 for value in inputs)

    def _key(self, seed: int) -> dict[str, Array]:
        is_open = self._has_key_input and RANDOM_KEY not in self.constants
        return {RANDOM_KEY: np.array(key_from_seed(seed), np.uint64)} if is_open else {}

    def _opens(self) -> bool:
        assert self.file
        if installed_runtime() is None:
            self.notes.append("pirkit stood in for an independent runtime; for one, pip install onnxruntime")
            return False
        try:
            self._session = Session(self.file, self.name)
        except Refused as refusal:
            self.program()  # pirkit's reader says more about a bad file, so its error comes first
            if refusal.is_invalid and self.is_written_by_pirkit:
                raise FormatError(f"{self.path or self.name}: onnxruntime refuses the model: {refusal}") from None
            self.notes.append(f"onnxruntime cannot run {self.name}: {refusal}")
        return self._session is not None


def _onnx_file(source: Program | Path | ModelProto | OnnxFile) -> OnnxFile | None:
    if isinstance(source, Program) or (isinstance(source, Path) and detect_format(source) != "onnx"):
        return None
    return source if isinstance(source, OnnxFile) else OnnxFile(source)


def _has_draws(program: Program | None) -> bool:
    """A draw with a seed of its own counts, though it needs no key."""
    blocks = [program.entry] if program else []
    for block in blocks:
        for op in block.walk():
            if op.name == "random_bits":
                return True
            if op.body and op.body.block not in blocks:
                blocks.append(op.body.block)
    return False
