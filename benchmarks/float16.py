"""The figures of docs/float16-plans.md: plans for two T5s and an autoencoder, on new inputs.

python benchmarks/float16.py
"""

from __future__ import annotations

import copy
import importlib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from nanguard.torch import plan_float16

Run = Callable[[Any], Any]

PLANNED = "Translate to German: The house is wonderful and the weather is nice."
OTHERS = [
    "What is the capital of France?",
    "Summarize: The council met on Monday and voted to repair the old bridge before the winter, "
    "although several members said that the money would be better spent on the school.",
    "Answer step by step: Tom has 3 apples and buys 4 more. How many has he now?",
    "Is this review positive or negative? I would not watch it again.",
    "Translate to French: My brother plays the piano every evening.",
    "Write a sentence about a dog.",
]


def error(run: Run, model: Any, exact: Any) -> float:
    torch.manual_seed(0)
    expected = run(exact).double()
    torch.manual_seed(0)
    return float((run(model).double() - expected).norm() / expected.norm())


def report(name: str, exact: Any, run: Run, others: list[Run]) -> Any:
    runs: list[None] = []

    def counted(model: Any) -> Any:
        runs.append(None)
        return run(model)

    start = time.perf_counter()
    plan = plan_float16(exact, counted)
    print(f"\n{name}: {len(runs)} runs in {time.perf_counter() - start:.1f} s\n{plan}")
    print(f"error of .half(): {error(run, copy.deepcopy(exact).half(), exact):.2g}")
    mended = plan.apply(copy.deepcopy(exact))
    print(f"worst error on other inputs: {max(error(each, mended, exact) for each in others):.2g}")
    return mended


def t5(name: str) -> None:
    words = transformers.AutoTokenizer.from_pretrained(name)
    exact = transformers.T5ForConditionalGeneration.from_pretrained(name)

    def answer(model: Any, prompt: str) -> Any:
        return model.generate(**words(prompt, return_tensors="pt"), max_new_tokens=24)

    def logits(prompt: str) -> Run:
        text, labels = words(prompt, return_tensors="pt"), answer(exact, prompt)[:, 1:]
        return lambda model: model(**text, labels=labels).logits

    mended = report(name, exact, logits(PLANNED), [logits(prompt) for prompt in OTHERS])
    for label, model in ("plan", mended), (".half()", copy.deepcopy(exact).half()):
        same = sum(answer(model, prompt).equal(answer(exact, prompt)) for prompt in OTHERS)
        print(f"{label}: the same text for {same} of {len(OTHERS)} other prompts")


def autoencoder() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    torch.manual_seed(0)
    exact = importlib.import_module("support.autoencoder").Autoencoder(32)

    def decoded(latent: Any) -> Run:
        return lambda model: model.decode(latent.to(next(model.parameters()).dtype))

    def whole(image: Any) -> Run:
        return lambda model: model(image.to(next(model.parameters()).dtype))

    others = [decoded(torch.randn(1, 4, 16, 16)) for _ in OTHERS]
    report("autoencoder", exact, whole(torch.randn(1, 3, 32, 32)), others)


if __name__ == "__main__":
    with torch.no_grad():
        autoencoder()
        t5("google/flan-t5-small")
        t5("google/flan-t5-base")
