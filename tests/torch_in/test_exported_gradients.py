"""`pk.grad` of an imported module is eager's gradient, or an error."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pirkit as pk


class Scaled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.tensor([0.5, -2, 1.5]))

    def forward(self, x):
        return self.function(x * self.weight)


def forward_results(prog, x):
    return torch.tensor(pk.interpret(prog, {"x": x.numpy()})["output"])


def differentiate(prog, order=1):
    with prog:
        y = pk.Tensor(prog.outputs["output"])
        for _ in range(order):
            (y,) = pk.grad(y * y, [prog.parameters["weight"]])
        prog.output("gradient", y)
    return prog


def assert_eagers_gradient(prog, module, x, order=1):
    y = gradient = module(x)
    for _ in range(order):
        (gradient,) = torch.autograd.grad(gradient.square().sum(), module.weight, create_graph=order > 1)
    found = pk.interpret(differentiate(prog, order), {"x": x.numpy()})
    assert_close([torch.tensor(each) for each in found.values()], [y, gradient], rtol=1e-4, atol=1e-5)


def assert_refuses(prog, module, x, cause):
    assert_close(forward_results(prog, x), module(x))
    with pytest.raises(pk.PirError, match=cause):
        differentiate(prog)


def through_file(module, x, folder, **settings):
    torch.export.save(torch.export.export(module, (x,), **settings), folder / "m.pt2")
    return pk.load(folder / "m.pt2")


def function_of(forward, backward, **more):
    methods = {name: staticmethod(each) for name, each in {"forward": forward, "backward": backward, **more}.items()}
    return type("Own", (torch.autograd.Function,), methods).apply


reverse = function_of(lambda ctx, x: x, lambda ctx, g: -g)
exponential = function_of(
    lambda x: x.exp(),
    lambda ctx, g: 2 * g * ctx.saved_tensors[0] * ctx.saved_tensors[1],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output, *inputs),
)


class Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).float()

    @staticmethod
    def backward(ctx, g):
        g = g.clone()
        g[ctx.saved_tensors[0].abs() > 1] = 0
        return g


class Several(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor, bias):
        with torch.no_grad():
            ctx.shape, ctx.factor, ctx.twice = x.shape, factor, x * 2
        signs = x.sign()
        ctx.mark_non_differentiable(signs)
        return x.flatten(), x.argmax(), signs, x + bias

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, flat, position, signs, shifted):
        return flat.view(ctx.shape) * ctx.twice / ctx.shape[0], None, shifted * ctx.factor


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, g):
        return g * 5


def with_several(x):
    flat, _, signs, shifted = Several.apply(x, 3.0, x[0])
    return flat.view(x.shape) * signs + shifted


def with_in_place(x):
    row = x[0]
    InPlace.apply(x)
    return x + row


def reentrant(x):
    return checkpoint(lambda x: reverse(x).sin(), x, use_reentrant=True) * x


@pytest.mark.parametrize("function", [reverse, exponential, Step.apply, with_several, with_in_place])
def test_an_autograd_function_keeps_its_backward(function):
    module = Scaled(function)
    assert_eagers_gradient(pk.from_torch(module, torch.randn(4, 3), [{0: Dim("n")}]), module, torch.randn(5, 3))


def test_a_reentrant_checkpoint_has_the_gradient_of_its_function():
    x = torch.randn(4, 3)
    assert_eagers_gradient(pk.from_torch(Scaled(reentrant), x), Scaled(lambda x: reverse(x).sin() * x), x)


def test_its_backward_is_saved_and_can_be_differentiated(tmp_path):
    module, x = Scaled(exponential), torch.rand(2, 3)
    pk.save(pk.from_torch(module, x), tmp_path / "m.pir")
    assert_eagers_gradient(pk.load(tmp_path / "m.pir"), module, x, order=2)


OUTSIDE = torch.ones(3)


@pytest.mark.parametrize(
    "backward",
    [
        lambda ctx, g: torch.from_numpy(g.numpy()),
        lambda ctx, g: (g * 1j).sinc().imag,
        lambda ctx, g: g * OUTSIDE,
        lambda ctx, g: g if g.shape[0] % 2 else -g,
    ],
)
def test_a_backward_that_cannot_be_traced_is_refused(backward, tmp_path):
    module, x = Scaled(function_of(lambda ctx, x: (x > 0).float(), backward)), torch.randn(4, 3)
    pk.save(pk.from_torch(module, x, [{0: Dim("n")}]), tmp_path / "m.pir")
    assert_refuses(pk.load(tmp_path / "m.pir"), module, torch.randn(5, 3), "backward of the autograd.Function Own")


@pytest.mark.parametrize(("function", "strict"), [(reverse, False), (Step.apply, False), (Step.apply, True)])
def test_a_file_has_lost_the_backward(function, strict, tmp_path):
    module, x = Scaled(lambda x: function(x) + x), torch.randn(4, 3)
    assert_refuses(through_file(module, x, tmp_path, strict=strict), module, x, "autograd.Function")


@pytest.mark.slow
def test_a_function_in_a_branch_is_refused():
    module, x = Scaled(lambda x: torch.cond(x.sum() > 0, lambda x: Step.apply(x), torch.sin, (x,))), torch.randn(4, 3)
    with torch.no_grad():
        assert_refuses(pk.from_torch(module, x), module, x, "autograd.Function")


def test_a_file_of_modules_that_call_each_other_has_its_gradient(tmp_path):
    class Child(nn.Linear):
        def forward(self, x):
            return nn.Tanh()(super().forward(x))

    module, x = Scaled(nn.Sequential(Child(3, 3), Scaled(nn.GELU()))), torch.randn(4, 3)
    assert_eagers_gradient(through_file(module, x, tmp_path), module, x)


def hooked_after_use(x):
    y = x.sin()
    x.register_hook(lambda g: -g)
    return y


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda m: setattr(m.function, "function", hooked_after_use),
        lambda m: setattr(m.function, "function", lambda x: x.grad_fn.register_prehook(lambda g: (-g[0],)) and x),
        lambda m: m.weight.register_hook(lambda g: -g),
        lambda m: m.function.register_full_backward_hook(lambda _, gs, __: (-gs[0],)),
        lambda m: m.register_full_backward_pre_hook(lambda _, gs: (-gs[0],)),
    ],
)
def test_a_hook_is_refused(add_hook):
    module, x = Scaled(Scaled(torch.sin)), torch.randn(4, 3)
    add_hook(module)
    assert_refuses(pk.from_torch(module, x), module, x, "has a gradient hook")


def test_a_custom_op_with_a_gradient_formula_is_never_differentiated_by_its_definition():
    with torch.library._scoped_library("pirkit_gradients", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
        library.impl("twice", function_of(lambda ctx, x: x * 2, lambda ctx, g: -g), "AutogradCPU")
        module, x = Scaled(torch.ops.pirkit_gradients.twice), torch.randn(4, 3)
        assert_refuses(pk.from_torch(module, x), module, x, "twice.* has a gradient formula")


def clamped_unseen(x):
    with torch.no_grad():
        x.clamp_(-0.5, 0.5)
        x[0] = 3
        z = x * 2
    return x * z


def written_through_detach(x):
    y = x * 1
    y[1:].detach().mul_(2)
    return y


def tracked_write_to_detached(x):
    y = x * 1
    d = y.detach()
    d += x.sin()
    y += 1
    with torch.no_grad():
        z = x * 2
    z += x.cos()
    return d + 2 * y + z


def tracked_again(x):
    with torch.no_grad():
        z = x * 2
        with torch.enable_grad():
            y = x.sin()
        z = z + y
    return y * z


def detached_in_place(x):
    y = x * 2
    z = y + 1
    y.detach_()
    return y * x + z


def in_inference_mode(x):
    with torch.inference_mode():
        z = x * 2
    return x + z


def inside_autocast(x):
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        z = x * 2
    return x * z


def differentiating(x):
    return x * torch.autograd.grad(exponential(x).sum(), x)[0]


UNTRACKED = [clamped_unseen, written_through_detach, tracked_write_to_detached, tracked_again, detached_in_place]
UNTRACKED += [in_inference_mode, inside_autocast, differentiating, lambda x: x * x.sum().item()]


@pytest.mark.parametrize("function", UNTRACKED)
def test_what_autograd_does_not_track(function):
    module, x = Scaled(function), torch.randn(4, 3)
    assert_eagers_gradient(pk.from_torch(module, x), module, x)


@pytest.mark.slow
def test_a_gradient_passes_through_a_branch():
    module, x = Scaled(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))), torch.rand(4, 3)
    assert_eagers_gradient(pk.from_torch(module, x), Scaled(lambda x: x.sin() if x.sum() > 0 else x.cos()), x)


def test_the_callers_inference_mode_stops_no_gradient():
    def function(x):
        return in_inference_mode(reverse(x))

    x = torch.randn(4, 3)
    with torch.inference_mode():
        prog = pk.from_torch(Scaled(function), x)
    assert_eagers_gradient(prog, Scaled(function), x)


def test_a_file_keeps_its_no_grad_regions(tmp_path):
    module, x = Scaled(clamped_unseen), torch.randn(4, 3)
    assert_eagers_gradient(through_file(module, x, tmp_path), module, x)


def test_an_assignment_to_data_is_refused():
    def assigning(x):
        x.data = x.round()
        return x

    with pytest.raises(pk.PirError, match=r"assignment to `\.data`"):
        pk.from_torch(Scaled(assigning), torch.randn(4, 3))


def test_scale_grad_by_freq():
    ids = torch.tensor([[0, 0, 1], [3, 3, 3]])
    module, x = Scaled(lambda x: F.embedding(ids, x, 1, scale_grad_by_freq=True) + x[0]), torch.randn(4, 3)
    assert_eagers_gradient(pk.from_torch(module, x), module, x)
    module = Scaled(lambda x: F.embedding_bag(ids, x, scale_grad_by_freq=True))
    assert_refuses(pk.from_torch(module, x), module, x, "scale_grad_by_freq")
