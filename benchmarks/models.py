"""Standard models at their usual sizes, written with PyTorch alone."""

import torch
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.branch = nn.Sequential(
            *normed(before, after, 3, stride), nn.ReLU(inplace=True), *normed(after, after, 3, 1)
        )
        self.skip = nn.Sequential(*normed(before, after, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.skip(x)).relu_()


def normed(before: int, after: int, kernel: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(after)]


def resnet18(outputs: int = 10) -> nn.Module:
    """The ImageNet network of He et al. (2016)."""
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    stem = [*normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, outputs)]
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head).eval()


class Transformer(nn.Module):
    """With `outputs`, an encoder that reads the mean over tokens. Without, a causal model with a tied head."""

    def __init__(self, words: int, tokens: int, width: int, depth: int, outputs: int | None = None) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(tokens, width)
        block = nn.TransformerEncoderLayer(width, width // 32, 4 * width, 0.0, "gelu", batch_first=True)
        self.blocks = nn.TransformerEncoder(block, depth)
        self.head = nn.Linear(width, outputs) if outputs else None
        self.eval()

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        if self.head is not None:
            return self.head(self.blocks(x).mean(1))
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1], x.device, x.dtype)
        return self.blocks(x, mask, is_causal=True) @ self.words.weight.T
