"""PEFT on frozen mixtures of experts, against the same adapters on a plain model."""

import copy

import pytest
import torch

import twin8
from tests.hf.fused.support import TOKENS, in_one_process
from tests.hf.moe.support import tiny_moe, with_real_weights
from tests.nn.support import assert_near
from twin8.nn.frozen.stack import FrozenStack

pytestmark = in_one_process

ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}


def adapted(model, **targets):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **targets))


def step(model):
    logits = model(input_ids=TOKENS).logits
    learning = [each for _, each in sorted(model.named_parameters()) if each.requires_grad]
    return [logits, *torch.autograd.grad(logits.sin().sum(), learning)]


def stacks_in(model):
    return sum(isinstance(each, FrozenStack) for each in model.modules())


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(
    "targets",
    [ON_EXPERTS, {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}],
    ids=["lora", "copies"],
)
def test_an_adapter_on_frozen_experts_gets_their_real_values(family, targets):
    twin8.freeze(model := copy.deepcopy(plain := tiny_moe(family)), "int4")
    plain = adapted(with_real_weights(plain, model), **targets)
    with pytest.warns(UserWarning, match="dequantized and no longer frozen"):
        model = adapted(model, **targets)
    assert_near(step(model), step(plain), 1e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "down_proj"]], ids=str)
@pytest.mark.filterwarnings("ignore:PEFT adapts")
def test_names_reach_what_they_do_in_a_plain_model(family, targets):
    twin8.freeze(model := tiny_moe(family), "int8")
    pair = [adapted(each, target_modules=targets) for each in (model, tiny_moe(family))]
    assert pair[0].get_nb_trainable_parameters()[0] == pair[1].get_nb_trainable_parameters()[0]
    assert step(pair[0])[0].isfinite().all()


def test_experts_stay_frozen_beside_other_adapters():
    twin8.freeze(model := copy.deepcopy(plain := tiny_moe()), "int8")
    plain = adapted(with_real_weights(plain, model), target_modules=["q_proj"])
    model = adapted(model, target_modules=["q_proj"])
    assert stacks_in(model) == 4
    assert_near(step(model), step(plain), 0.15)  # the experts' backward pass is in FP8


def test_freeze_leaves_experts_that_have_an_adapter():
    report = twin8.freeze(model := adapted(tiny_moe(), **ON_EXPERTS), "int8")
    assert [*report.skipped.values()].count("an adapter reads its weights") == 2
    assert not stacks_in(model)
    assert step(model)[0].isfinite().all()
