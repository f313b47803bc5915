"""FP4 and activation order, between twin8 and transformers with the compressed-tensors package."""

import pytest

import twin8
from tests.hf.checkpoint.formats.test_reading import SMALL_EXPERTS
from tests.hf.checkpoint.formats.writers import FORMATS, write_llama
from tests.hf.checkpoint.support import in_one_process, real_weights
from tests.hf.checkpoint.test_experts import write
from tests.nn.support import assert_identical

pytestmark = [in_one_process, pytest.mark.filterwarnings("ignore:twin8 does not round inputs")]


@pytest.fixture
def assert_decodes_to(package, transformers):
    def check(folder, real):
        config = transformers.CompressedTensorsConfig(run_compressed=False)
        auto = transformers.AutoModelForCausalLM
        model = auto.from_pretrained(folder, quantization_config=config)
        theirs = {key: model.get_parameter(key).detach().bfloat16() for key in real}
        assert_identical(theirs, {key: t.bfloat16() for key, t in real.items()})  # as its FP4 is

    return check


@pytest.mark.parametrize("preset", ["MXFP4", "NVFP4", "NVFP4A16"])
def test_both_decode_its_presets_alike(preset, package, assert_decodes_to, tmp_path):
    kind = preset[:5].lower()
    config = package.quantization.QuantizationConfig(
        config_groups={preset: ["Linear"]},
        format=f"{kind}-pack-quantized",
        ignore=["lm_head"],
        quantization_status="compressed",
    )
    write_llama(tmp_path, config.model_dump(mode="json"), FORMATS[f"compressed {kind}"][1])
    assert_decodes_to(tmp_path, real_weights(twin8.load(tmp_path)))


@pytest.mark.parametrize("name", ["gptq", "awq", "quark mxfp4", "compressed nvfp4"])
def test_it_reads_a_save(name, assert_decodes_to, tmp_path):
    real = write_llama(tmp_path, *FORMATS[name])
    twin8.save(twin8.load(tmp_path), again := tmp_path / "again")
    assert_decodes_to(again, real)


def test_it_reads_mxfp4_experts(assert_decodes_to, tmp_path):
    plain = write(tmp_path, *FORMATS["compressed mxfp4"], num_local_experts=3, **SMALL_EXPERTS)
    twin8.save(twin8.load(tmp_path), again := tmp_path / "again")
    assert_decodes_to(again, real_weights(plain))


def test_a_save_warns_that_it_misreads_nvfp4_experts(tmp_path):
    write(tmp_path, *FORMATS["compressed nvfp4"], num_local_experts=3, **SMALL_EXPERTS)
    with pytest.warns(UserWarning, match="transformers cannot read .* NVFP4's outer scales"):
        twin8.save(twin8.load(tmp_path), tmp_path / "again")


def test_it_honours_or_refuses_layers_in_activation_order(package, assert_decodes_to, tmp_path):
    real = write_llama(tmp_path, *FORMATS["gptq reordered"])
    with pytest.warns(UserWarning, match='saved with actorder="group"'):
        twin8.save(twin8.load(tmp_path), again := tmp_path / "again")
    try:
        package.quantization.QuantizationArgs(group_size=32, actorder="group")
    except ValueError:
        with pytest.raises(ValueError, match="actorder"):
            assert_decodes_to(again, real)
    else:
        assert_decodes_to(again, real)


def test_it_refuses_experts_in_activation_order(assert_decodes_to, tmp_path):
    plain = write(tmp_path, *FORMATS["gptq reordered"], num_local_experts=3, **SMALL_EXPERTS)
    with pytest.warns(UserWarning, match="transformers cannot read .* activation order"):
        twin8.save(twin8.load(tmp_path), again := tmp_path / "again")
    with pytest.raises(ValueError, match="actorder"):
        assert_decodes_to(again, real_weights(plain))
