"""The benchmark of whole training steps of a quarter of Llama-3-8B.

Each `time_` function gives a group of rows, and they may share one `Trainee` in any order.
"""

import copy
import functools
import importlib
import random
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

import twin8
from twin8.cli.bench import training
from twin8.cli.bench.models import LLAMA_8B, TINY, build
from twin8.cli.bench.rows import Row
from twin8.cli.console import progress
from twin8.common.clock import wall_time
from twin8.common.errors import first_line
from twin8.nn.casts import RECIPES

Tensor = torch.Tensor

QUARTER_LLAMA = LLAMA_8B._replace(layers=8, vocabulary=32064)

_SHORT = ((3, 1000), (1, 1024), (1, 512))
_LENGTHS, _NEW_LENGTHS = range(1500, 4097), 32
_PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
_ADAPTERS = {  # whether they are in fp32, as is PEFT's default, and their dropout
    "fp32 adapters": (True, 0.0),
    "bf16 adapters": (False, 0.0),
    "fp32 adapters, dropout 0.05": (True, 0.05),
}
_EMBEDDING_GAIN = 2**10
_LARGEST_ERROR = 0.3
_LARGEST_ERROR_WITH_DROPOUT = 0.6  # each contender draws its own masks


class Trainee:
    """A bf16 model, and the one optimizer that serves it and all copies on its parameters."""

    def __init__(self, model: Any, size: tuple[int, int]) -> None:
        self.model, self.size, self.where = model, size, model.device
        self.on_gpu = self.where.type == "cuda"
        self.parameters = [each for each in model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, lr=1e-7, fused=True)

    def tokens(self, batch: int, length: int) -> Tensor:
        return torch.randint(self.model.config.vocab_size, (batch, length), device=self.where)

    def steps(self, recipes: Iterable[str]) -> dict[str, "_Step"]:
        models = {recipe: training.converted(self.model, recipe) for recipe in recipes}
        return {name: _Step(self, each) for name, each in {"bf16": self.model, **models}.items()}


class _Step:
    def __init__(self, trainee: Trainee, model: Any) -> None:
        self._trainee, self._model = trainee, model
        self._is_delayed = bool(training.scaling_states(model))

    def __call__(self, tokens: Tensor) -> None:
        self.forward(tokens).loss.backward()
        self._trainee.optimizer.step()
        if self._is_delayed:
            twin8.update_scales(self._model)
        self._trainee.optimizer.zero_grad()

    def forward(self, tokens: Tensor) -> Any:
        return self._model(input_ids=tokens, labels=tokens)

    def results(self, tokens: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """The loss and the gradients. The weights stay as they are, for the next contender."""
        for _ in range(1 + self._is_delayed):  # a delayed scale is in use from the second step
            loss = self.forward(tokens).loss
            gradients = torch.autograd.grad(loss, self._trainee.parameters)
            twin8.update_scales(self._model)
        return loss.detach(), gradients


def quarter_llama(where: torch.device) -> Trainee:
    work = QUARTER_LLAMA if where.type == "cuda" else TINY
    return Trainee(build(work, where)[0], (work.batch, work.length))


def measure(where: torch.device, full: bool) -> tuple[dict[str, Any], str]:
    """The results as data, and as text."""
    trainee = quarter_llama(where)
    notes: list[str] = []
    groups: list[Callable[[Trainee], list[Row]]] = [time_recipes]
    if full:
        groups += [time_short, time_new_lengths]
        groups += [functools.partial(group, notes=notes) for group in (time_lora, time_torchao)]
    rows = [row for group in progress(groups, "timing") for row in group(trainee)]
    if full:
        notes.insert(0, "'first' counts only the steps in which a contender met a length first.")
    config = trainee.model.config
    legend = (
        f"Llama {config.num_hidden_layers}x{config.hidden_size} with AdamW, by wall time. Losses "
        "and gradients were checked first.\nMemory is beyond weights and AdamW's state. 'held' is "
        "what the forward pass leaves allocated, with its output."
    )
    return {"results": rows}, "\n".join([training.describe(rows), legend, *notes])


def time_recipes(trainee: Trainee, recipes: Iterable[str] = RECIPES) -> list[Row]:
    return [_row(trainee, trainee.steps(recipes), trainee.size)]


def time_short(trainee: Trainee) -> list[Row]:
    steps = trainee.steps(["rowwise"])
    return [_row(trainee, steps, size) for size in (_SHORT if trainee.on_gpu else [(3, 10)])]


def time_new_lengths(trainee: Trainee) -> list[Row]:
    """The mean time of a step whose length is new, after a warm-up on as many other lengths.

    Libraries keep a plan for each shape, so whoever meets a length second may get it for free. The
    second row therefore counts only the steps in which a contender went first.
    """
    lengths, count = (_LENGTHS, _NEW_LENGTHS) if trainee.on_gpu else (range(12, 33), 4)
    drawn, batch = random.Random(0).sample(lengths, 2 * count), trainee.size[0]
    steps = trainee.steps(["rowwise"])
    _check(trainee, steps, trainee.tokens(batch, drawn[0]))
    _run_lengths(trainee, steps, drawn[:count])
    timed = _run_lengths(trainee, steps, drawn[count:])

    def mean_time(name: str, among: Sequence[Row]) -> float:
        per_token = sum(each["us"][name] for each in among) / sum(each["length"] for each in among)
        return round(float(per_token) * statistics.fmean(drawn[count:]), 1)

    whole = {name: mean_time(name, timed) for name in steps}
    first = {n: mean_time(n, [each for each in timed if each["first"] == n]) for n in steps}
    label = f"{batch}x{lengths[0]}..{lengths[-1]}, new lengths"
    return [{"name": label, "us": whole, "steps": timed}, {"name": f"{label}, first", "us": first}]


def time_lora(trainee: Trainee, notes: list[str]) -> list[Row]:
    try:
        peft = importlib.import_module("peft")
    except ImportError as error:
        notes.append(f"LoRA was left out: {first_line(error)}")
        return []
    rows = []
    for name, (in_fp32, dropout) in _ADAPTERS.items():
        adapted = Trainee(_with_lora(peft, trainee.model, in_fp32, dropout), trainee.size)
        most = _LARGEST_ERROR_WITH_DROPOUT if dropout else _LARGEST_ERROR
        rows.append(
            _row(adapted, adapted.steps(["rowwise"]), adapted.size, f", LoRA, {name}", most)
        )
    return rows


def time_torchao(trainee: Trainee, notes: list[str]) -> list[Row]:
    recipes, tokens = ("tensorwise", "rowwise"), trainee.tokens(*trainee.size)
    steps, peers = trainee.steps(recipes), {}
    for recipe in recipes:
        name = f"torchao {recipe}, compiled"
        try:
            peer = _Step(trainee, _with_torchao(trainee.model, recipe))
            _check(trainee, {"bf16": steps["bf16"], name: peer}, tokens)
            peers[name] = peer
        except Exception as error:  # other people's libraries fail in many ways
            notes.append(f"{name} was left out: {first_line(error)}")
    return [_row(trainee, steps | peers, trainee.size, ", with torchao")] if peers else []


def _row(
    trainee: Trainee,
    steps: Mapping[str, _Step],
    size: tuple[int, int],
    remark: str = "",
    most: float = _LARGEST_ERROR,
) -> Row:
    _check(trainee, steps, tokens := trainee.tokens(*size), most)
    calls = {name: functools.partial(step, tokens) for name, step in steps.items()}
    calls["bf16"]()  # makes the optimizer's state
    times = training.times_of(calls, trainee.where, rounds=7)
    row: Row = {"name": "{}x{}{}".format(*size, remark), "us": times}
    if trainee.on_gpu:
        forwards = {name: functools.partial(step.forward, tokens) for name, step in steps.items()}
        row["held_bytes"] = {name: training.held_bytes(each) for name, each in forwards.items()}
        row["peak_bytes"] = {name: training.peak_bytes(each) for name, each in calls.items()}
    return row


def _check(
    trainee: Trainee, steps: Mapping[str, _Step], tokens: Tensor, most: float = _LARGEST_ERROR
) -> None:
    """Random layers amplify each other's rounding, until right gradients differ by 0.8.

    Larger embeddings prevent that, so they are scaled up for the check, and exactly back after it.
    """
    embeddings = trainee.model.get_input_embeddings().weight.detach()
    embeddings *= _EMBEDDING_GAIN
    try:
        expected_loss, expected = steps["bf16"].results(tokens)
        for name in list(steps)[1:]:
            loss, gradients = steps[name].results(tokens)
            training.check_loss(name, loss, expected_loss)
            training.check_gradients(name, gradients, expected, most)
    finally:
        embeddings /= _EMBEDDING_GAIN


def _run_lengths(trainee: Trainee, steps: Mapping[str, _Step], lengths: Sequence[int]) -> list[Row]:
    """Each of two contenders goes first at half of the lengths, short and long alike."""
    timed, gpus = [], [trainee.where] * trainee.on_gpu
    for length in lengths:
        tokens = trainee.tokens(trainee.size[0], length)
        order = list(steps)[:: 1 if sorted(lengths).index(length) % 4 in (0, 3) else -1]
        times = {name: wall_time(functools.partial(steps[name], tokens), gpus, 1) for name in order}
        timed.append({"length": length, "first": order[0], "us": times})
    return timed


def _with_lora(peft: Any, model: Any, in_fp32: bool, dropout: float) -> Any:
    # PEFT freezes the parameters that it is given, so it gets others on the same memory.
    aliases = {id(each): torch.nn.Parameter(each.detach()) for each in model.parameters()}
    config = peft.LoraConfig(r=16, lora_alpha=32, lora_dropout=dropout, target_modules=_PROJECTIONS)
    base = copy.deepcopy(model, aliases)
    adapted = peft.get_peft_model(base, config, autocast_adapter_dtype=in_fp32)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)  # at zero, lora_A would get no gradient
    return adapted.train()


def _with_torchao(model: Any, recipe: str) -> Any:
    """Compiled by parts, as torchtitan does, so that all layers share one graph."""
    float8 = importlib.import_module("torchao.float8")
    model = training.sharing_parameters(model)
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    float8.convert_to_float8_training(model.model.layers, config=config)
    # Without `fullgraph`, a part could fall back to eager mode unnoticed.
    for part in (*model.model.layers, model.model.norm):
        part.compile(fullgraph=True, dynamic=False)
    model.loss_function = torch.compile(model.loss_function, fullgraph=True, dynamic=False)
    return model
