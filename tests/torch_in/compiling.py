import copy

import torch
from torch.testing import assert_close


def compiled(function, dynamic=None, **options):
    options = {"strict": True, **options}
    return torch.compile(function, backend="pirkit", options=options, dynamic=dynamic, fullgraph=True)


def assert_same_step(model, *inputs, twin=None, ours=None):
    twin = copy.deepcopy(model) if twin is None else twin
    ours = compiled(twin) if ours is None else ours
    found = []
    for function, module in ((model, model), (ours, twin)):
        leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
        module.zero_grad()
        y = function(*leaves)
        (y * torch.linspace(-1, 2, y.numel()).view(y.shape)).sum().backward()
        found.append((y, [x.grad for x in (*leaves, *module.parameters())], list(module.buffers())))
    assert_close(found[1], found[0], rtol=1e-4, atol=1e-4)
