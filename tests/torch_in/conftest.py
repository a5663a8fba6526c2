import pytest


@pytest.fixture(autouse=True)
def fresh_torch():
    import torch

    from pirkit.torch_backend import compiled_graph

    torch.manual_seed(0)
    torch._dynamo.reset()
    compiled_graph._warned.clear()
