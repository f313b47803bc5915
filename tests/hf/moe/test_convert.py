"""`convert` on mixtures of experts, against transformers' own loop over the experts."""

import copy
import pickle

import pytest
import torch

import twin8
from tests.hf.fused.support import PADDING, TOKENS, assert_models_agree, in_one_process, step
from tests.hf.moe.support import (
    MOE_FAMILIES,
    WITH_FUSED_ATTENTION,
    experts_of,
    routed_tokens,
    tiny_moe,
)
from tests.nn.decoder import assert_agree, converted
from tests.nn.support import assert_identical, assert_near, each_recipe, with_kernels
from tests.nn.unrounded import no_rounding

pytestmark = in_one_process

UNEVEN = [0, 1, 300, 0, 129]


def experts_step(experts, x, choices, weights):
    """The output, and the gradients of both inputs and of each parameter."""
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    y = experts(x, choices, weights)
    leaves = [x, weights, *(each for each in experts.parameters() if each.requires_grad)]
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [y.detach(), *torch.autograd.grad(y, leaves, grad)]


def experts_pair(family="qwen3_moe", recipe="rowwise", **changes):
    plain = experts_of(tiny_moe(family, **changes))[0]
    return converted(plain, recipe), plain


@each_recipe
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_only_the_rounding_differs(family, recipe):
    plain = tiny_moe(family)
    report = twin8.convert(model := copy.deepcopy(plain), recipe)
    assert {"model.layers.0.mlp.experts", "model.layers.1.mlp.experts"} <= {*report.converted}
    assert "and the experts of 2 MoE blocks" in repr(report)
    fused = [family in WITH_FUSED_ATTENTION] * 2
    assert_models_agree(model, plain, fused, attention_mask=PADDING)


@with_kernels
@pytest.mark.parametrize("counts", [UNEVEN, [0, 0, 0, 77, 0]], ids=["uneven", "all to one"])
@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("qwen3_moe", "rowwise"),
        ("mixtral", "blockwise"),
        ("mixtral", "delayed"),
        ("gpt_oss", "rowwise"),
        ("gpt_oss", "blockwise"),
    ],
)
def test_an_expert_with_no_token_gets_a_zero_gradient(backend, family, recipe, counts):
    experts, plain = (each.to(backend.device) for each in experts_pair(family, recipe))
    tokens = routed_tokens(plain, counts, backend.device)
    experts_step(experts, *routed_tokens(plain, [9] * 5, backend.device))  # it leaves nothing stale
    got = experts_step(experts, *tokens)
    assert_near(got, experts_step(plain, *tokens), 0.25 if family == "gpt_oss" else 0.12)
    for grad in got[3:]:
        assert [bool(each.any()) for each in grad] == [count > 0 for count in counts]


@with_kernels
def test_a_step_gives_the_same_bits_on_every_run(backend):
    experts = experts_pair()[0].to(backend.device, torch.bfloat16)
    x, _, _ = routed_tokens(experts, [200], backend.device, torch.bfloat16)
    weights, choices = backend.randn(200, 5).softmax(1).topk(4)
    first = experts_step(experts, x, choices, weights)
    if backend.name == "gfx942":
        with twin8.emulate("gfx942", reverse_lanes=True):
            assert_identical(experts_step(experts, x, choices, weights), first)
    assert_identical(experts_step(experts, x, choices, weights), first)


def test_routing_and_the_gate_launch_nothing_but_these(emulator, launches):
    experts = experts_pair(recipe="blockwise", hidden_size=128, moe_intermediate_size=128)[0]
    with twin8.emulate("gfx942"):
        experts_step(experts, *routed_tokens(experts, [9] * 5))
    names = [name.removesuffix("_skinny") for name in launches]
    fprop = ["cast_transpose", "cast_transpose", "list_row_tiles", "gemm"]  # x, and the weight
    backward = ["cast_transpose", "gemm", *fprop[1:]]
    assert names == ["route", *fprop * 2, "sum_rows", "dot_rows", *backward * 2, "sum_rows"]


@no_rounding()
@pytest.mark.parametrize("learning", ["gate_up_proj", "down_proj", "down_proj_bias", "none"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_any_parameter_may_be_fixed(family, learning):
    pair = experts_pair(family)
    for name, each in (named for own in pair for named in own.named_parameters()):
        each.requires_grad_(name == learning)
    tokens = routed_tokens(pair[1], [3, 0, 9, 1, 2])
    assert_near(*(experts_step(each, *tokens) for each in pair), 1e-5)


def without_a_gate(experts):
    experts.has_gate, experts.up_proj = False, torch.nn.Parameter(experts.gate_up_proj[:, :64] * 1)
    del experts.gate_up_proj


def transposed(experts):
    experts.is_transposed = True
    for each in experts.parameters():
        each.data = each.data.mT.contiguous()


CHANGES = {
    "no gate": without_a_gate,
    "transposed": transposed,
    "an activation that is not fused": lambda each: setattr(each, "act_fn", torch.nn.GELU()),
    "a hook": lambda each: each.act_fn.register_forward_hook(lambda _, __, y: 2 * y),
    "a patched gate": lambda each: setattr(each, "_apply_gate", lambda x: x[:, ::2] * x[:, 1::2]),
}


@no_rounding()
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.parametrize("change", CHANGES)
def test_the_interface_is_followed_even_after_a_change(change, recipe):
    pair = experts_pair("mixtral", recipe)
    pair[1].config._experts_implementation = "batched_mm"  # which reads the attributes too
    tokens = routed_tokens(pair[1], [3, 0, 9, 1, 2])
    experts_step(pair[0], *tokens)
    for each in pair:
        CHANGES[change](each)
    assert_near(*(experts_step(each, *tokens) for each in pair), 1e-5)


@no_rounding()
def test_a_choice_of_another_ranks_expert_adds_nothing():
    pair = experts_pair()
    x, choices, weights = routed_tokens(pair[1], [3, 0, 9, 1, 2, 7])
    got = experts_step(pair[0], x, choices, weights)
    want = experts_step(pair[1], x, choices % 5, weights * (choices < 5))
    want[2] *= choices < 5
    assert_near(got, want, 1e-5)


def test_no_tokens():
    experts, plain = experts_pair()
    y, *grads = experts_step(experts, *routed_tokens(plain, [0] * 5))
    assert y.shape == (0, 32)
    assert not any(each.any() for each in grads)


@no_rounding()
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_parameters_routers_and_the_auxiliary_loss_stay_as_they_are(family):
    model = copy.deepcopy(plain := tiny_moe(family, router_aux_loss_coef=1.0))
    parameters = [*model.parameters()]
    twin8.convert(model)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert [*model.state_dict()] == [*plain.state_dict()]
    results = []
    for each in (model, plain):
        out = each(TOKENS, labels=TOKENS, output_router_logits=True)
        grads = torch.autograd.grad(out.loss, [*each.parameters()])
        results.append([out.loss, out.aux_loss, *out.router_logits, *grads])
    assert_near(*results, 1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_checkpointing_changes_nothing(recipe, reentrant):
    model = converted(tiny_moe(), recipe).train()
    expected = step(model, use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_agree(step(model, use_cache=False), expected, 1e-6)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_autocast_keeps_the_dtypes(family):
    experts, plain = experts_pair(family)
    tokens = routed_tokens(plain, [30] * 5)
    with torch.autocast("cpu", torch.bfloat16):
        got = experts_step(experts, *tokens)
    assert {each.dtype for each in got} == {torch.float32}
    assert_near(got, experts_step(plain, *tokens), 0.25)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_copies_and_a_compiled_module_are_the_same(family):
    experts, _ = experts_pair(family, "blockwise")
    tokens = routed_tokens(experts, [3, 0, 9, 1, 2])
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    for each in (copy.deepcopy(experts), pickle.loads(pickle.dumps(experts)), compiled):
        assert_identical(experts_step(each, *tokens), experts_step(experts, *tokens))


def test_experts_that_cannot_be_replaced_are_reported():
    model = tiny_moe(num_hidden_layers=4)
    _, normed, own, _ = experts_of(model)
    normed.has_post_expert_norm = True
    own.__class__ = type("Own", (type(own),), {"forward": lambda self, x, *_: x})
    skipped = twin8.convert(model, skip="*.0.mlp.experts").skipped
    assert [skipped.get(f"model.layers.{i}.mlp.experts") for i in range(4)] == [
        "matches skip='*.0.mlp.experts'",
        "a norm follows each of its experts",
        "stacked experts that do not follow transformers' experts interface",
        None,
    ]
    assert twin8.convert(model).skipped["model.layers.3.mlp.experts"] == "already in FP8"


def test_a_skip_function_for_linear_layers_leaves_experts():
    report = twin8.convert(tiny_moe(), skip=lambda _, layer: layer.in_features < 16)
    assert report.skipped["model.layers.0.mlp.experts"].startswith("skip could not judge it")
    report = twin8.convert(tiny_moe(), skip=lambda name, _: ".0." in name)
    assert "model.layers.1.mlp.experts" in report.converted


def test_arguments_may_have_the_interfaces_names_or_the_models():
    experts, plain = experts_pair("gpt_oss")
    x, choices, weights = routed_tokens(plain, [3] * 5)
    expected = experts(x, choices, weights)
    assert torch.equal(experts(x, top_k_weights=weights, top_k_index=choices), expected)
    assert torch.equal(experts(x, routing_weights=weights, router_indices=choices), expected)


def test_a_wrong_call_is_named():
    experts, plain = experts_pair()
    x, choices, weights = routed_tokens(plain, [3] * 5)
    for arguments, message in [
        ((x[:, 1:], choices, weights), "the same K"),
        ((x[1:], choices, weights), r"hidden_states \[tokens, width\]"),
        ((x, choices, weights[1:]), "the routing weights must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            experts(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_graph_of_a_step_follows_the_routing(family):
    experts = experts_pair(family)[0].cuda()
    tokens = routed_tokens(experts, [86] * 5, "cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        x, weights = tokens[0].requires_grad_(), tokens[2].requires_grad_()

        def run():
            y = experts(x, tokens[1], weights)
            return [y.detach(), *torch.autograd.grad(y, [x, weights, *experts.parameters()], y)]

        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            got = run()
        tokens[1].copy_(routed_tokens(experts, UNEVEN)[1])
        graph.replay()
        assert_identical(got, run())
