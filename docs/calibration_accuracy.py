"""Prints the KL divergence from fp32 of int4 models, rounded to nearest and calibrated.

Usage: python docs/calibration_accuracy.py TEXT_FILE [OTHER_TEXT_FILE ...]. It calibrates on the
first half of TEXT_FILE, and measures on its second half and on each other file. It runs on the CPU,
in about five minutes of one core.
"""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import twin8

Tensor = torch.Tensor

GROUP_SIZES = {"openai-community/gpt2": 128, "HuggingFaceTB/SmolLM2-135M-Instruct": 64}
LENGTH, CALIBRATION, HELD_OUT = 512, 16, 8  # tokens in a sequence, and the numbers of sequences


def sequences(tokenizer: Any, text: str, count: int) -> Tensor:
    """Taken at even steps through the text."""
    pieces = (text[i * len(text) // count :][: 20 * LENGTH] for i in range(count))
    return tokenizer([*pieces], truncation=True, max_length=LENGTH, return_tensors="pt").input_ids


@torch.no_grad()
def divergences(plain: Any, models: list[Any], tokens: Tensor) -> Tensor:
    """Of each model, in nats a token, on one sequence."""
    exact, *found = (each(tokens[None]).logits[0].log_softmax(-1) for each in (plain, *models))
    return torch.stack([F.kl_div(x, exact, reduction="batchmean", log_target=True) for x in found])


def main(paths: list[Path]) -> None:
    own, *others = (" ".join(path.read_text(encoding="utf-8").split()) for path in paths)
    middle = len(own) // 2
    for name, size in GROUP_SIZES.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        batches = sequences(tokenizer, own[:middle], CALIBRATION).split(1)
        twin8.freeze(nearest := copy.deepcopy(plain), "int4", group_size=size)
        calibrated = copy.deepcopy(plain)
        twin8.freeze(calibrated, "int4", group_size=size, calibration=batches)
        for path, text in zip(paths, [own[middle:], *others], strict=True):
            held_out = sequences(tokenizer, text, HELD_OUT)
            kl = torch.stack([divergences(plain, [nearest, calibrated], x) for x in held_out]).mean(
                0
            )
            print(f"{name} on {path.name}: {kl[0]:.3f} to nearest, {kl[1]:.3f} calibrated")


if __name__ == "__main__":
    main([*map(Path, sys.argv[1:])])
