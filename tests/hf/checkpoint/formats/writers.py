"""Random matrices in each format, with the values that the format's definition gives them.

A writer takes a weight, of which it uses the shape, and gives its tensors and its real values.
"""

import torch

from tests.hf.checkpoint.support import write_foreign
from tests.hf.checkpoint.test_experts import compressed
from tests.hf.checkpoint.test_load import in_blocks, in_fp8
from tests.support import E4M3

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_CHANNELS = [0, 2, 4, 6, 1, 3, 5, 7]  # of a word's nibbles, lowest first
STATIC = {"input_scale": torch.tensor(1 / 64)}


def words(codes, bits):
    """Along the last axis. In int64, so that a subtraction can borrow across fields."""
    return (codes.unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)


def integers(weight, bits, size, is_symmetric, is_reordered=False, least_zero=0):
    """Codes [K, N], zero points and scales [groups, N], each column's group, and real values."""
    channels, k = weight.shape
    g_idx = torch.arange(k) // (k if size == -1 else size)
    grid = int(g_idx[-1]) + 1, channels
    if is_reordered:  # a gate and an up projection see the same inputs, so they share it
        g_idx = g_idx[torch.randperm(k, generator=torch.Generator().manual_seed(k))]
    codes, zeros = torch.randint(2**bits, (k, channels)), torch.randint(least_zero, 2**bits, grid)
    zeros = zeros.fill_(2 ** (bits - 1)) if is_symmetric else zeros
    scales = ((torch.rand(grid) + 1) / 2 ** (bits + 4)).half()
    real = (codes - zeros[g_idx]) * scales[g_idx].float()
    return codes, zeros, scales, g_idx.int(), real.T.contiguous()


def gptq(bits=4, size=32, sym=False, desc_act=False, maker="autogptq", has_g_idx=True):
    """`maker` is autogptq or gptqmodel for the first convention, or v2 for the second."""
    told = {"quant_method": "gptq", "bits": bits, "group_size": size}
    told |= {"sym": sym, "desc_act": desc_act}
    if maker != "autogptq":
        told["meta"] = {"quantizer": ["gptqmodel:2.2.0"]}
        told["checkpoint_format"] = "gptq_v2" if maker == "v2" else "gptq"

    def quantize(weight):
        least = int(maker == "autogptq")  # it cannot store a zero point of 0
        codes, zeros, scales, g_idx, real = integers(weight, bits, size, sym, desc_act, least)
        qzeros = words(zeros, bits) - (maker != "v2") * words(torch.ones_like(zeros), bits)
        own = {"qweight": words(codes.T, bits).T.int().contiguous(), "qzeros": qzeros.int()}
        return own | {"scales": scales} | ({"g_idx": g_idx} if has_g_idx else {}), real

    return told, quantize


def awq(size=32, zero_point=True):
    def interleaved(codes):
        return words(codes.unflatten(1, (-1, 8))[..., AWQ_CHANNELS].flatten(1), 4).int()

    def quantize(weight):
        codes, zeros, scales, _, real = integers(weight, 4, size, not zero_point)
        return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales}, real

    told = {"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM"}
    return told | {"zero_point": zero_point}, quantize


def fp4_codes(weight):
    nibbles = torch.randint(16, weight.shape)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).byte(), E2M1[nibbles]


def in_mxfp4(name):
    def quantize(weight):
        octets, values = fp4_codes(weight)
        exponents = torch.randint(116, 122, (len(weight), weight.shape[1] // 32))
        real = torch.ldexp(values, exponents.repeat_interleave(32, 1) - 127)
        return {name: octets, "weight_scale": exponents.byte()}, real

    return quantize


def in_nvfp4(is_modelopt):
    """ModelOpt's outer scale multiplies. The other divides, and is a power of two to be exact."""

    def quantize(weight):
        octets, values = fp4_codes(weight)
        scales = (torch.rand(len(weight), weight.shape[1] // 16) * 448).to(E4M3)
        if is_modelopt:
            outer = (torch.rand(()) + 1) / 2**16
            own = {"weight": octets, "weight_scale_2": outer, "input_scale": torch.tensor(0.1)}
        else:
            outer = 0.5 ** torch.randint(14, 17, (1,))
            own = {"weight_packed": octets, "weight_global_scale": 1 / outer}
            own["input_global_scale"] = torch.tensor([10.0])
        real = values * (scales.float() * outer).repeat_interleave(16, 1)
        return own | {"weight_scale": scales}, real

    return quantize


def in_modelopts_blocks(weight):
    own, real = in_blocks(weight)
    return {
        "weight": own["weight"],
        "weight_scale": own["weight_scale_inv"][:, None, :, None],
    }, real


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def quark(weight, inputs):
    layer = {"weight": weight, "input_tensors": inputs, "output_tensors": None, "bias": None}
    export = {"weight_format": "real_quantized", "pack_method": "reorder"}
    return {"quant_method": "quark", "global_quant_config": layer, "export": export}


def fp4_groups(kind, size):
    terms = {"type": "float", "num_bits": 4, "group_size": size}
    group = {"targets": ["Linear"], "weights": terms, "input_activations": dict(terms)}
    return compressed(group | {"format": f"{kind}-pack-quantized"})


BY_TENSOR = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
BY_CHANNEL = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0}
IN_MX = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}

FORMATS = {
    "gptq": gptq(),
    "gptq 8 bits": gptq(8, -1, sym=True, maker="v2"),
    "gptq reordered": gptq(sym=True, desc_act=True),
    "awq": awq(),
    "quark fp8": (quark(BY_TENSOR, BY_TENSOR), in_fp8((), **STATIC)),
    "quark fp8 by channel": (
        quark(BY_CHANNEL, BY_CHANNEL | {"ch_axis": 1, "is_dynamic": True}),
        in_fp8((-1,)),
    ),
    "quark mxfp4": (quark(IN_MX, IN_MX | {"is_dynamic": True}), in_mxfp4("weight")),
    "modelopt fp8": (modelopt("FP8"), in_fp8((), **STATIC)),
    "modelopt fp8 by channel": (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), in_fp8((-1,))),
    "modelopt fp8 in blocks": (modelopt("FP8_PB_WO"), in_modelopts_blocks),
    "modelopt mxfp4": (modelopt("MXFP4"), in_mxfp4("weight")),
    "modelopt nvfp4": (modelopt("NVFP4"), in_nvfp4(True)),
    "compressed mxfp4": (fp4_groups("mxfp4", 32), in_mxfp4("weight_packed")),
    "compressed nvfp4": (fp4_groups("nvfp4", 16), in_nvfp4(False)),
}


def write_llama(folder, told, quantize, **options):
    """Gives all its real weights."""
    return write_foreign(folder, told, quantize, num_hidden_layers=1, **options)
