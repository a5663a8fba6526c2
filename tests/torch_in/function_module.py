import torch


class Function(torch.nn.Module):
    """A function of one tensor, as the module that torch.export needs."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
