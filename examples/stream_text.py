"""Freezes a chat model and streams its answer, on a GPU if there is one."""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import twin8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--scheme", default="fp8", choices=("fp8", "int8", "int4"))
    parser.add_argument("--kv-cache", choices=("fp8",))
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    twin8.freeze(model.to(device), options.scheme, kv_cache=options.kv_cache)

    # From here on it is ordinary transformers code.
    chat = [{"role": "user", "content": options.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    tokens = model.generate(**inputs.to(device), streamer=streamer, max_new_tokens=options.tokens)
    seconds, count = time.perf_counter() - start, tokens.shape[1] - inputs["input_ids"].shape[1]
    print(f"{count} tokens in {seconds:.1f} s on {device}, set-up included", file=sys.stderr)


if __name__ == "__main__":
    main()
