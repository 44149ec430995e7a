"""GPT-2 training steps, for the sections that time one."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import transformers


class Size(NamedTuple):
    layers: int
    width: int
    batch: int
    length: int
    vocabulary: int
    head_width: int = 32

    def __str__(self) -> str:
        shape = f"batch {self.batch} × {self.length}, {self.vocabulary:,} tokens"
        return f"{self.layers} layers, width {self.width}, {shape}"


TINY = Size(2, 64, 4, 32, 1000)
MID_SIZED = Size(4, 384, 8, 128, 8192)
GPT2_SMALL = Size(12, 768, 8, 1024, 50257, head_width=64)


class Run:
    def __init__(self, size: Size, device: str = "cpu", fused: bool | None = None) -> None:
        transformers.logging.set_verbosity_error()
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            n_layer=size.layers,
            n_embd=size.width,
            n_head=size.width // size.head_width,
            n_positions=size.length,
            vocab_size=size.vocabulary,
        )
        self.model = transformers.GPT2LMHeadModel(config).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=fused)
        self.tokens = torch.randint(size.vocabulary, (size.batch, size.length), device=device)

    def step(self) -> Any:
        self.optimizer.zero_grad()
        loss = self.model(self.tokens, labels=self.tokens).loss
        loss.backward()
        self.optimizer.step()
        return loss
