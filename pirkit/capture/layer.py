"""`Layer`: a function with named state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from passes import recompute
from pir import Tensor, ops, scope
from pir.dtypes import Array
from pir.errors import ArgumentError, DTypeError, TraceError, UnsupportedError, did_you_mean
from pirkit.capture.function import StaticLayer, call_in_open_program
from pirkit.capture.runtime import hooks
from pirkit.capture.runtime.session import active
from pirkit.capture.runtime.values import Wrapper
from pirkit.capture.state import ATTRIBUTE_CLOCK, Parameter, Stateful, open_binding


class Layer(Stateful):
    """Subclass it, keep parameters, buffers and other layers in attributes, and write `forward`.

    Called with arrays it runs as `to_static(layer)` does; called in an open program it adds its state and ops there.
    """

    __slots__ = ("_static",)  # outside __dict__, so that a copy does not take it along

    _static: StaticLayer

    training = True
    gradient_checkpointing = False
    """Whether a gradient computes this layer again, instead of saving its activations. It has no effect in eval."""

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(f"{type(self).__name__} must define forward")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if scope.open_scope() is None:
            return self._compiled()(*args, **kwargs)
        if active() is None:
            return call_in_open_program(self, *args, **kwargs)
        open_binding().adopt(self)
        forward = hooks.attribute(self, "forward")
        if hooks.attribute(self, "gradient_checkpointing") and hooks.attribute(self, "training"):
            return recompute(hooks.call, forward, *args, **kwargs)
        return hooks.call(forward, *args, **kwargs)

    def _compiled(self) -> Any:
        if isinstance(self.forward, Wrapper):
            return self.forward
        if not hasattr(self, "_static"):
            object.__setattr__(self, "_static", StaticLayer(self, None, full_graph=False))
        return self._static

    def create_parameter(self, array: Any, trainable: bool = True) -> Tensor:
        """A parameter with a copy of `array` as its data. It takes the name of the attribute that it is put in."""
        return Parameter(array, "parameter", bool(trainable))

    def register_buffer(self, name: str, array: Any) -> Tensor:
        """Make the attribute `name` state that is not trained, with a copy of `array` as its data."""
        if not isinstance(name, str) or not name or "." in name or hasattr(Layer, name):
            raise ArgumentError(f"a buffer's name must be free for an attribute, and have no dot, but is {name!r}")
        buffer = Parameter(array, "buffer")
        setattr(self, name, buffer)
        return buffer

    def parameters(self) -> list[Tensor]:
        """The parameters of this layer and of those inside it."""
        return [each for each in self.named_state().values() if each.role == "parameter"]

    def train(self) -> Self:
        """Put this layer, and those inside it, in training mode."""
        return self._set_mode(True)

    def eval(self) -> Self:
        """Put this layer, and those inside it, in inference mode."""
        return self._set_mode(False)

    def _set_mode(self, training: bool) -> Self:
        for _, item in self.walk():
            if isinstance(item, Layer):
                item.training = training
        return self

    def state_dict(self) -> dict[str, Array]:
        """A copy of each parameter and buffer, under its dotted name."""
        return {name: each.numpy() if active() else each.array.copy() for name, each in self.named_state().items()}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace every parameter and buffer. If a name is missing or unknown or an array does not fit, none is."""
        own = self.named_state()
        if not isinstance(state, Mapping):
            raise ArgumentError(f"set_state_dict takes a mapping from name to array, not a {type(state).__name__}")
        for name in state:
            if name not in own:
                raise ArgumentError(f"set_state_dict: the layer has no state {name!r}{did_you_mean(name, own)}")
        if missing := [repr(name) for name in own if name not in state]:
            raise ArgumentError(f"set_state_dict: {', '.join(missing)} must be given too")
        arrays = {name: own[name].fitted(state[name], f"state {name!r}") for name in own}
        for name, array in arrays.items():
            if active():
                own[name][...] = array
            else:
                own[name].take_over(array)

    def __setattr__(self, name: str, value: Any) -> None:
        present, capture = vars(self).get(name), active()
        if isinstance(present, Parameter) and not isinstance(value, Parameter | None):
            self._assign_state(name, present, value)
        elif value is not present or name not in vars(self):
            if capture:
                capture.changing(self, f"setting the attribute {name}", value)
            object.__setattr__(self, name, value)
            ATTRIBUTE_CLOCK.tick()
        elif capture:
            hooks.attribute(self, name)  # a graph may leave the assignment out only while it changes nothing

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        ATTRIBUTE_CLOCK.tick()

    def _assign_state(self, name: str, state: Parameter, value: Any) -> None:
        """`layer.name = value` gives a parameter or buffer new content."""
        current, capture = scope.open_scope(), active()
        if current is None or not (capture or isinstance(value, Tensor)):
            state.take_over(state.fitted(value, f"the attribute {name!r}"))
        elif value is not state.handle:  # else `layer.name += x` has written it
            binding = open_binding()
            if capture and capture.in_region:
                capture.effect(f"rebinding {name}, unlike `{name}[...] = value`,")
            if current.block is not binding.program.entry:
                raise TraceError(f"{name} cannot be rebound in a branch or loop; write {name}[...] = value")
            new = ops.as_tensor(value, like=state.dtype)
            if new.dtype != state.dtype:
                raise DTypeError(f"the attribute {name!r} must stay {state.type}, but is given {new.type}")
            binding.rebind(state, ops.with_shape(new, state.shape, f"the attribute {name!r}").value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __repr__(self) -> str:
        count = sum(int(each.size) for each in self.named_state().values())
        return f"<{type(self).__name__} with {count} values of state, in {'training' if self.training else 'eval'}>"
