"""Trains a small Llama on the bytes of a text file, in FP8. It runs on a CPU, CUDA or ROCm."""

import argparse
import itertools
import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import twin8

RECIPES = ("rowwise", "tensorwise", "delayed", "blockwise", "bf16")
MOST_BYTES = 2**30  # of the file; the rest is not read
HELD_OUT = 0.05


def parse_arguments() -> argparse.Namespace:
    small = not torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file, in any encoding")
    parser.add_argument("--recipe", nargs="+", choices=RECIPES, default=RECIPES[:1])
    parser.add_argument("--attention", nargs="+", choices=("sdpa", "twin8"), default=["sdpa"])
    parser.add_argument(
        "--packed", action="store_true", help="a line that ends in a full stop ends a document"
    )
    parser.add_argument("--steps", type=positive, default=100 if small else 500)
    parser.add_argument("--width", type=positive, default=64 if small else 512)
    parser.add_argument("--layers", type=positive, default=2 if small else 4)
    parser.add_argument("--experts", type=positive, help="make it a Mixtral, with two a token")
    parser.add_argument("--length", type=positive, default=64 if small else 512, help="in bytes")
    parser.add_argument("--batch", type=positive, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="also write the losses here")
    options = parser.parse_args()
    if options.width % 64 or options.length < 2:
        parser.error("--width must be a multiple of 64, and --length at least 2")
    if options.experts == 1:
        parser.error("--experts must be at least 2")
    if options.json and (options.json.suffix != ".json" or not options.json.parent.is_dir()):
        parser.error("--json must name a .json file in a folder that exists")
    try:
        with options.text.open("rb") as file:
            options.data = bytearray(file.read(MOST_BYTES))
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error.strerror}")
    if len(options.data) < (least := round(options.length / HELD_OUT)):
        parser.error(f"{options.text} has {len(options.data)} bytes, and --length needs {least}")
    return options


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def packed(tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    """Each document counts its positions from 0, and its first byte is not predicted."""
    starts = torch.zeros_like(tokens, dtype=torch.bool)
    starts[:, 2:] = (tokens[:, :-2] == ord(".")) & (tokens[:, 1:-1] == ord("\n"))
    columns = torch.arange(tokens.shape[1], device=tokens.device)
    positions = columns - (columns * starts).cummax(1).values
    return {"position_ids": positions, "labels": tokens.masked_fill(starts, -100)}


def name_of(recipe: str, attention: str) -> str:
    return recipe if attention == "sdpa" else f"{recipe} with FP8 attention"


def train(
    recipe: str, attention: str, options: argparse.Namespace, device: str
) -> dict[str, object]:
    name = name_of(recipe, attention)
    data = torch.frombuffer(options.data, dtype=torch.uint8)
    training, held_out = data.tensor_split([-round(HELD_OUT * len(data))])
    batches = torch.Generator().manual_seed(options.seed)
    torch.manual_seed(options.seed)
    moe = {"num_local_experts": options.experts, "output_router_logits": True}
    config = AutoConfig.for_model(
        "mixtral" if options.experts else "llama",
        **(moe if options.experts else {}),
        vocab_size=256,
        hidden_size=options.width,
        intermediate_size=options.width * 7 // (4 if options.experts else 2),
        num_key_value_heads=options.width // 64,
        num_hidden_layers=options.layers,
        num_attention_heads=options.width // 64,
        use_cache=False,
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(device)
    if recipe != "bf16":
        report = twin8.convert(model, recipe)
        print(f"{len(report.converted)} layers compute in FP8; left alone: {report.skipped}")
    optimizer = torch.optim.AdamW(model.parameters(), 0.25 / options.width, (0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((1 + step) / (0.1 * options.steps), 1 - step / options.steps)
    )

    def loss_on(text: torch.Tensor) -> torch.Tensor:
        windows = text.unfold(0, options.length, 1)
        chosen = torch.randint(len(windows), (options.batch,), generator=batches)
        tokens = windows[chosen].to(device).long()
        inputs = packed(tokens) if options.packed else {"labels": tokens}
        with torch.autocast(device, torch.bfloat16):
            return model(tokens, **inputs).loss

    losses = []
    for step in range(1, options.steps + 1):
        loss = loss_on(training)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        twin8.update_scales(model)  # only the delayed recipe needs it
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step % max(options.steps // 5, 1) == 0:
            print(f"{name}, step {step}: loss {losses[-1]:.4f}")

    model.eval()
    with torch.no_grad():
        final = torch.stack([loss_on(held_out) for _ in range(20)]).mean().item()
    print(f"{name}: loss {final:.4f} on the held-out end of the file")
    return {"losses": losses, "held_out": final}


def main() -> None:
    options = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"  # ROCm's GPUs are "cuda" too
    runs = itertools.product(options.recipe, options.attention)
    results = {name_of(*run): train(*run, options, device) for run in runs}
    if options.json:
        card = torch.cuda.get_device_name() if device == "cuda" else "CPU"
        options.json.write_text(json.dumps({"device": card, "recipes": results}))


if __name__ == "__main__":
    main()
