import logging

import pytest

import pirkit as pk


@pytest.fixture(autouse=True)
def fresh_torch(monkeypatch):
    import torch

    from pirkit.torch_backend import compiled_graph

    torch.manual_seed(0)
    torch._dynamo.reset()
    compiled_graph._warned.clear()
    # pytest gives this log a handler, which makes PyTorch print every graph that it traces.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "disabled", True)
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])


@pytest.fixture
def interpreted(monkeypatch):
    """For the tests that are about the graph and not about kernels."""
    from pirkit.torch_backend import runner

    monkeypatch.setattr(runner, "Executable", lambda prog, threads: lambda feed: pk.interpret(prog, feed))
