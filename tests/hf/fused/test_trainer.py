"""Fused layers and the loss under transformers' Trainer."""

import pytest

import twin8
from tests.hf.fused.support import TOKENS, fused_calls, in_one_process, pair
from tests.nn.decoder import assert_agree
from tests.nn.support import assert_identical
from tests.nn.unrounded import no_rounding

pytestmark = in_one_process


def trained(model, transformers, folder, resume=None):
    """Each step has two microbatches, which count different numbers of tokens."""

    class UpdateScales(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **kwargs):
            twin8.update_scales(model)

    options = {"max_steps": 4, "save_steps": 2, "optim": "sgd", "learning_rate": 0.1}
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    options |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "max_grad_norm": 0}
    rows = [{"input_ids": row, "labels": row} for row in (TOKENS[0], TOKENS[1, :4])]
    arguments = transformers.TrainingArguments(folder, **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[UpdateScales])
    trainer.train(resume)
    return model


@pytest.mark.parametrize("recipe", ["rowwise", "delayed"])
@no_rounding()
def test_it_trains_as_the_plain_model_does(recipe, transformers, tmp_path):
    with fused_calls() as calls:
        models = [trained(each, transformers, tmp_path) for each in pair(recipe=recipe)]
    assert len(calls) == 16
    assert_agree(*(dict(each.named_parameters()) for each in models))


def test_a_delayed_model_resumes_bit_for_bit(transformers, tmp_path):
    whole, resumed = (
        trained(pair(recipe="delayed")[0], transformers, tmp_path, resume).state_dict()
        for resume in (None, str(tmp_path / "checkpoint-2"))
    )
    assert whole["model.layers.0.mlp.up_proj.grad_scaling.history"].count_nonzero() == 4
    assert_identical(resumed, whole)
