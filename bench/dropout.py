"""Luthier's dropout masks in place of PEFT's random ones, so that the two can be compared gradient by gradient."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from peft.tuners.lora import LoraLayer

SEED = 3407
STRIDE = np.uint32(0x9E3779B9)
# Modules that run as one product lie together in the adapter's vector: their As, then their Bs.
FUSED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}

Words: TypeAlias = NDArray[np.uint32]


@dataclass
class Place:
    """The row that the model reads next."""

    step: int = 0
    row: int = 0


def mix(words: Words) -> Words:
    words = (words ^ words >> 16) * np.uint32(0x85EBCA6B)
    words = (words ^ words >> 13) * np.uint32(0xC2B2AE35)
    return (words ^ words >> 16).astype(np.uint32)


class Mask(torch.nn.Module):
    def __init__(self, rate: float, a_offset: int, place: Place) -> None:
        super().__init__()
        self.rate, self.place = rate, place
        self.salt = mix(np.array([a_offset], np.uint32) ^ STRIDE)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        _, tokens, features = x.shape
        keys = np.zeros(tokens, np.uint32)
        for word in [SEED, 0, self.place.step, self.place.row, np.arange(tokens)]:
            keys = mix((keys + STRIDE) ^ np.asarray(word, np.uint32))
        bits = mix(mix(keys ^ self.salt)[:, None] + np.arange(features // 2, dtype=np.uint32) * STRIDE)
        kept = bits.view("<u2") >= round(self.rate * 65536)
        return x * torch.from_numpy(kept).to(x.device) / (1 - self.rate)


def install_masks(model: Any, rate: float) -> Place:
    def product(named: tuple[str, Any]) -> tuple[str, str]:
        parent, name = named[0].rsplit(".", 1)
        return parent, FUSED_WITH.get(name, name)

    place, offset = Place(), 0
    layers = [(name, module) for name, module in model.named_modules() if rate and isinstance(module, LoraLayer)]
    for _, group in groupby(layers, product):
        parts: list[Any] = [module for _, module in group]
        for part in parts:
            part.lora_dropout["default"] = Mask(rate, offset, place)
            offset += part.lora_A["default"].weight.numel()
        offset += sum(part.lora_B["default"].weight.numel() for part in parts)
    return place
