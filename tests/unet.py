"""A small U-Net with the layers of a diffusion model's: group norms, attention, both kinds of upsampling."""

import torch
from torch import nn


def _block(inputs, outputs):
    layers = (nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU())
    return nn.Sequential(*layers, nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([_block(3, 16), _block(16, 32)])
        self.middle, self.qkv = _block(32, 64), nn.Conv2d(64, 192, 1)
        self.transposed, self.up = nn.ConvTranspose2d(64, 32, 2, 2), nn.ModuleList([_block(64, 32), _block(48, 16)])
        self.head = nn.Conv2d(16, 2, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        query, key, value = self.qkv(x).flatten(2).chunk(3, 1)
        x = x + (value @ (key.transpose(1, 2) @ query / 8).softmax(1)).view(x.shape)
        x = self.up[0](torch.cat([self.transposed(x), skips[1]], 1))
        x = self.up[1](torch.cat([nn.functional.interpolate(x, scale_factor=2), skips[0]], 1))
        return self.head(x)
