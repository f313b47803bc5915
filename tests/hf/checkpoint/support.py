"""A small Llama, and checkpoints of it as other programs write them."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import twin8
from twin8.nn.frozen.stack import FrozenStack

SCHEMES = ["fp8", "int8", "int4"]
TOKENS = torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(0))
UP = "model.layers.0.mlp.up_proj"

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)
in_one_process = pytest.mark.xdist_group("transformers")  # it takes seconds to import


def llama(dtype=torch.float32, seed=0, **changes):
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**{"vocab_size": 64, **sizes, **heads, **changes})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


# More than ten experts, so that the order of their numbers is not that of their names.
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 64}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
FAMILIES = {
    "mixtral": {"num_local_experts": 12},
    "qwen2_moe": {**_EXPERTS, "num_experts": 12, "shared_expert_intermediate_size": 32},
    "qwen3_moe": {**_EXPERTS, "num_experts": 12},
    "olmoe": {"num_experts": 12},
    "phimoe": {"num_local_experts": 12},
    "hunyuan_v1_moe": {"num_experts": 12, "moe_topk": 2},
    "jamba": {"num_experts": 12, "expert_layer_offset": 0, "attn_layer_offset": 0},
    "nemotron_h": {  # its experts have no gate
        **{**_EXPERTS, "n_routed_experts": 12, "use_cache": False},
        **{"layers_block_type": ["moe", "attention"]},
    },
    "gpt_oss": {"num_local_experts": 12},
    "granitemoe": {"num_local_experts": 12},
    "deepseek_v3": {
        **{**_EXPERTS, "n_routed_experts": 12, "first_k_dense_replace": 0, "n_group": 1},
        **{"topk_group": 1, "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16},
    },
    "llava": {},
}
WHOLE_STACKS = ["gpt_oss", "granitemoe"]  # their files have no matrix for each expert


def of_family(family, **changes):
    import transformers

    torch.manual_seed(0)
    sizes = _SIZES | FAMILIES[family] | changes
    if family == "llava":
        vision = {**sizes, "image_size": 14}
        config = transformers.LlavaConfig(text_config=sizes, vision_config=vision)
        return transformers.LlavaForConditionalGeneration(config).eval()
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def is_ignored(folder, layer):
    """By the rule that vLLM and compressed-tensors share."""
    ignore = json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]
    return any(re.match(e[3:], layer) if e.startswith("re:") else e == layer for e in ignore)


def frozen(scheme, device="cpu", **options):
    twin8.freeze(model := llama(**options).to(device), scheme)
    return model


def saved(folder, scheme="fp8", **options):
    twin8.save(model := frozen(scheme, **options), folder)
    return model


def put_on_hub(folder, monkeypatch):
    """Any name on the hub gives the folder's files. This gives the list of what is asked for."""
    hub, asked = pytest.importorskip("huggingface_hub"), []

    def download(name, file, revision):
        asked.append((name, revision))
        if not (folder / file).exists():
            raise hub.errors.EntryNotFoundError(file)
        return folder / file

    monkeypatch.setattr(hub, "hf_hub_download", download)
    return asked


def real_weights(model):
    """Of a model that twin8 holds, in fp32 on the CPU."""
    weights = {name: p.detach().float().cpu() for name, p in model.named_parameters()}
    for name, layer in model.named_modules():
        if isinstance(layer, twin8.nn.FrozenLinear):
            weights[f"{name}.weight"] = layer.weight.dequantize().cpu()
        elif isinstance(layer, FrozenStack):
            real = layer.quantized_weight.dequantize().cpu()
            is_transposed = model.get_submodule(name.rpartition(".")[0]).is_transposed
            weights[name] = real.mT if is_transposed else real
    return weights


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_tensors(folder, change):
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_foreign(folder, told, quantize, **options):
    """`quantize` gives a weight's tensors and its real values. This gives all real weights."""
    model, tensors = llama(**options), {}
    real = {key: t.float() for key, t in model.state_dict().items()}
    for key, t in model.state_dict().items():
        own = {"weight": t}
        if key.endswith("_proj.weight"):
            own, real[key] = quantize(t.float())
        tensors |= {key.removesuffix("weight") + name: each for name, each in own.items()}
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=told))
    save_file(tensors, folder / "model.safetensors")
    return real


def largest_float_in_loading(folder):
    """The elements of the largest tensor, wider than FP8, that `load` makes."""
    sizes = set()

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            made = op(*args, **kwargs or {})
            if isinstance(made, torch.Tensor) and made.is_floating_point() and not made.is_meta:
                sizes.add(made.numel() * (made.dtype != torch.float8_e4m3fn))
            return made

    with Watch():
        twin8.load(folder)
    return max(sizes)
