import shutil
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import pirkit as pk
from pirkit.cli import main
from tests.torch_in.function_module import Function


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(7, 4, 0), nn.BatchNorm1d(4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.unused = nn.Parameter(torch.ones(2), requires_grad=False)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, ids):
        self.calls += 1
        h = self.norm(self.embed(ids).transpose(1, 2)).transpose(1, 2)
        h = F.scaled_dot_product_attention(h, h, h, is_causal=True) * h.detach()
        return {"scores": self.head(F.gelu(F.layer_norm(h, [4]))).softmax(-1)}


SHAPES = {"ids": {0: Dim("batch"), 1: Dim("length", max=9)}}


def results(prog, *inputs):
    feed = {name: x.numpy() for name, x in zip(prog.inputs, inputs, strict=True)}
    return [torch.tensor(y) for y in pk.interpret(prog, feed).values()]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    net, path = Net().eval(), tmp_path_factory.mktemp("torch") / "net.pt2"
    torch.export.save(torch.export.export(net, (torch.randint(7, (2, 3)),), dynamic_shapes=SHAPES), path)
    return net, path


def test_a_module_keeps_its_names_sizes_updates_and_gradients():
    net = Net()
    prog = pk.from_torch(net, (torch.randint(7, (2, 3)),), SHAPES)
    assert list(prog.parameters) == [name for name, _ in net.named_parameters()]
    assert set(prog.buffers) == {name for name, _ in net.named_buffers()}
    assert prog.frozen == {"unused"} and net.calls == 0
    assert prog.inputs["ids"].shape == ("batch", "length") and list(prog.outputs) == ["scores"]
    assert {"softmax", "layer_norm", "gelu", "attention", "batch_norm", "linear"} <= set(prog.op_counts())
    with prog:
        prog.output(
            "gradient", pk.grad(pk.Tensor(prog.outputs["scores"])[..., 1], [prog.parameters["embed.weight"]])[0]
        )
    for shape in ((4, 5), (1, 9)):
        ids = torch.randint(7, shape)
        y = net(ids)["scores"]
        expected = [y, *torch.autograd.grad(y[..., 1].sum(), net.embed.weight)]
        assert_close(results(prog, ids), expected, rtol=1e-4, atol=1e-4)
    assert_close({name: torch.tensor(prog.state[name]) for name in prog.buffers}, dict(net.named_buffers()))
    with pytest.raises(pk.PirError, match="length up to 9"):
        results(prog, torch.zeros(2, 10, dtype=torch.int64))


def test_a_file_loads_like_its_module(saved):
    net, path = saved
    prog, ids = pk.load(path), torch.randint(7, (3, 5))
    assert list(prog.parameters) == [name for name, _ in net.named_parameters()]
    assert_close(results(prog, ids), [net(ids)["scores"]])


def test_the_commands_take_a_file(saved, tmp_path, capsys):
    assert main(["show", str(saved[1])]) == 0
    assert "softmax" in capsys.readouterr().out
    np.savez(tmp_path / "in.npz", ids=np.ones((2, 4), "int64"))
    assert main(["run", str(saved[1]), "--input", str(tmp_path / "in.npz"), "-o", str(tmp_path / "out.npz")]) == 0
    assert_close(torch.tensor(np.load(tmp_path / "out.npz")["scores"]), saved[0](torch.ones(2, 4).long())["scores"])
    assert main(["lower", str(saved[1]), "-o", str(tmp_path / "net.onnx"), "--check"]) == 0
    ids = torch.randint(7, (3, 5))
    assert_close(results(pk.load(tmp_path / "net.onnx"), ids)[:1], [saved[0](ids)["scores"]])


def test_bad_files_are_refused(saved, tmp_path):
    for name in ("net.onnx", "model.bin", "net", "net.pt", "net.pt2.zip", "net.safetensors"):
        with pytest.raises(pk.PirError, match="can run code"):
            pk.load(shutil.copy(saved[1], tmp_path / name))
    (tmp_path / "cut.pt2").write_bytes(saved[1].read_bytes()[:2000])
    torch.save({"w": torch.ones(2)}, tmp_path / "weights.pt2")
    for name in ("cut.pt2", "weights.pt2"):
        with pytest.raises(pk.PirError, match="torch.export.save"):
            pk.load(tmp_path / name)
    with zipfile.ZipFile(saved[1]) as whole, zipfile.ZipFile(tmp_path / "part.pt2", "w") as part:
        for name in whole.namelist():
            part.writestr(name, b"{" if name.endswith("model.json") else whole.read(name))
    with pytest.raises(pk.PirError, match="cannot read"):
        pk.load(tmp_path / "part.pt2")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[1:] - x[:-1], x[-2:], x.flatten()[::3] / x.shape[0] ** 0.5, x[x > 0]),
        lambda x: [F.interpolate(x.T[None], scale_factor=scale, mode="linear") for scale in (1.5, 0.7)],
        lambda x: (torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), torch.ones((x > 0).sum().item())),
    ],
)
def test_dynamic_sizes(function):
    prog = pk.from_torch(Function(function), (torch.randn(6, 3),), [{0: Dim.AUTO}])
    for x in (torch.randn(10, 3), -torch.rand(7, 3)):
        assert_close(results(prog, x), list(function(x)))


@pytest.mark.parametrize(
    "condition",
    [
        lambda n: n % 2 == 0,
        lambda n: n // 3 != 3,
        lambda n: int(-n / 2) == -3,
        lambda n: n * 0.7 < 6,
        lambda n: torch.sym_not((n * n < 20) | (n > 8) & (n < 11)),
    ],
)
def test_a_branch_on_a_size_holds_only_for_the_sizes_that_take_it(condition):
    prog = pk.from_torch(Function(lambda x: x + 1 if condition(x.shape[0]) else x), torch.ones(6), [{0: Dim.AUTO}])
    for size in range(2, 13):
        if condition(size):
            assert_close(results(prog, torch.ones(size)), [torch.full([size], 2.0)])
        else:
            with pytest.raises(pk.PirError, match="the model was exported for"):
                results(prog, torch.ones(size))


@pytest.mark.parametrize("strict", [False, True])
def test_a_file_keeps_the_conditions_on_its_sizes(strict, tmp_path):
    class Even(nn.Module):
        def forward(self, *xs, named):
            return xs[0] if xs[1].shape[0] % 2 or named["y"].shape[0] % 2 else -xs[0]

    xs, named = (torch.ones(4), torch.ones(6)), {"named": {"y": torch.ones(8)}}
    shapes = {"xs": (None, {0: Dim.AUTO}), "named": {"y": {0: Dim.AUTO}}}
    torch.export.save(torch.export.export(Even(), xs, named, dynamic_shapes=shapes, strict=strict), tmp_path / "m.pt2")
    prog = pk.load(tmp_path / "m.pt2")
    assert_close(results(prog, *map(torch.ones, (4, 8, 2))), [-xs[0]])
    for sizes in ((4, 7, 8), (4, 6, 5)):
        with pytest.raises(pk.PirError, match=r"% 2\) == 0"):
            results(prog, *map(torch.ones, sizes))


def test_a_size_that_is_a_multiple():
    prog = pk.from_torch(Function(lambda x: x.view(-1, 2).sum(1)), torch.ones(6), [{0: 2 * Dim("pairs")}])
    assert_close(results(prog, torch.ones(8)), [torch.full([4], 2.0)])
    with pytest.raises(pk.PirError):
        results(prog, torch.ones(7))


def test_a_recurrent_layer_stays_a_loop():
    lstm = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)
    prog, x = pk.from_torch(lstm, (torch.randn(2, 5, 3),), [{0: Dim("batch"), 1: Dim("length")}]), torch.randn(3, 7, 3)
    y, states = lstm(x)
    assert prog.op_counts()["rnn"] == 1
    assert_close(results(prog, x), [y, *states])


def test_no_gradient_passes_through_a_no_grad_region():
    class Scaled(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            with torch.no_grad():
                scale = self.weight.abs().sum()
                y += self.bias
                self.total.add_(scale)
            return (y * y * scale).sum()

    module, x = Scaled(2, 3), torch.randn(4, 2)
    module.register_buffer("total", torch.zeros(()))
    with torch.no_grad():
        prog = pk.from_torch(module, x)
    with prog:
        for name, gradient in zip(
            "wb", pk.grad(pk.Tensor(prog.outputs["output"]), list(prog.parameters.values())), strict=True
        ):
            prog.output(name, gradient)
    y = module(x)
    assert_close(results(prog, x), [y, *torch.autograd.grad(y, module.parameters())])
    assert_close(torch.tensor(prog.state["total"]), module.total)


def test_a_write_to_an_input_is_an_output():
    prog, x = pk.from_torch(Function(lambda x: x.add_(1) * 2), {"x": np.ones(2, "float32")}), np.ones(2, "float32")
    found = pk.interpret(prog, {"x": x})
    assert {name: y.tolist() for name, y in found.items()} == {"output": [4, 4], "x.updated": [2, 2]}
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (Function(lambda x: torch.linalg.eigvals(x.diag())), "aten.linalg_eig"),
        (Function(lambda x: x if x.sum() > 0 else -x), "torch.export cannot capture"),
        (torch.relu, "torch.nn.Module"),
    ],
)
def test_what_cannot_be_taken_is_named(module, cause):
    with pytest.raises(pk.PirError, match=cause):
        pk.from_torch(module, (torch.ones(2),))


def test_inputs_have_the_names_in_forward(tmp_path):
    class Cased(nn.Module):
        def forward(self, X, x, pairs, *more, Scale, pairs_A):
            return X.sub_(x) * Scale + pairs["A"] * 10 + pairs["a"][0] * 100 + more[0] * 1000 + pairs_A

    values = torch.arange(1.0, 8).view(7, 1).repeat(1, 2)
    args, kwargs = (
        (*values[:2], {"A": values[2], "a": [values[3]]}, values[4]),
        {"pairs_A": values[5], "Scale": values[6]},
    )
    names = ["X", "x", "pairs_A_", "pairs_a_0", "more_0", "pairs_A", "Scale"]
    args, kwargs = torch.utils._pytree.tree_map(torch.clone, (args, kwargs))
    torch.export.save(torch.export.export(Cased(), args, kwargs), tmp_path / "m.pt2")
    found = pk.interpret(pk.load(tmp_path / "m.pt2"), dict(zip(names, values.numpy(), strict=True)))
    assert found["output"].tolist() == Cased()(*args, **kwargs).tolist()
    assert found["X.updated"].tolist() == [-1, -1]


def test_sizes_are_named_after_such_inputs():
    class Cased(nn.Module):
        def forward(self, X, x):
            return X.sum() - x.sum()

    prog = pk.from_torch(Cased(), (torch.ones(2), torch.ones(3)), [{0: Dim.AUTO}] * 2)
    assert {name: x.shape for name, x in prog.inputs.items()} == {"X": ("X_0",), "x": ("x_0",)}


def test_dynamic_shapes_may_be_a_collection():
    x, shapes = torch.ones(2, 3), torch.export.ShapesCollection()
    shapes[x] = {0: Dim("batch")}
    assert pk.from_torch(Function(torch.sin), x, shapes).inputs["x"].shape == ("batch", 3)
    with pytest.raises(pk.PirError, match="does not fit"):
        pk.from_torch(Function(torch.sin), x.clone(), shapes)
