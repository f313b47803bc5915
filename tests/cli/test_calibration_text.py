"""The text that `twin8 quantize --calibration` reads, and the flags that go with it."""

import json
import random
import shutil

import pytest
import torch

import twin8
from tests.hf.checkpoint.support import edit_json, in_one_process, llama, real_weights
from tests.nn.support import assert_identical
from twin8.cli import calibration_text
from twin8.common.tensor_files import Entry

pytestmark = in_one_process

WORDS = ["<s>", "</s>", "?", "user", "é", *"abcdefgh"]
TEXT = " ".join(random.Random(0).choices(WORDS[4:], k=600))
CHAT = {"messages": [{"role": "user", "content": "b c"}]}


@pytest.fixture(scope="module")
def tokenizer():
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    numbers = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    template = "{% for m in messages %}{{ m.role + ' ' + m.content + ' ' }}{% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@pytest.fixture(scope="module")
def source(tokenizer, tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 101}
    llama(num_hidden_layers=1, **sizes).save_pretrained(folder := tmp_path_factory.mktemp("plain"))
    tokenizer.save_pretrained(folder)
    return folder


def lines(*records):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records)


RECORDS = [{"id": 1, "text": "a é"}, {"text": None}, {"text": " "}, CHAT, {"text": "d\ne f g h"}]
JOINED = ["<s> a é </s> user", "<s> b c d e"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "\ufeffa é\r\n\r\nb c d e f g h", ["<s> a é b c", "<s> d e f g"]),
        ("a.txt", "[1] { a b c d e f", ["<s> ? ? a b", "<s> c d e f"]),
        ("a.jsonl", lines(*RECORDS), JOINED),
        ("a.txt", "\ufeff" + lines(*RECORDS).replace("\n", "\r\n\r\n"), JOINED),
        ("a.json", json.dumps(RECORDS, indent=2), JOINED),
        ("a.JSONL", lines(*RECORDS) + '{"text": "cut sho', JOINED),
        ("a.json", '["a \\ud83d b", "c d e"]', ["<s> a ? b </s>", "<s> c d e </s>"]),
    ],
)
def test_samples_follow_on_from_the_start(name, content, expected, tokenizer, tmp_path):
    (path := tmp_path / name).write_bytes(content.encode())
    samples = calibration_text.samples_of(path, calibration_text.text_of(path), tokenizer, 2, 5)
    assert [" ".join(WORDS[token] for token in each[0]) for each in samples] == expected


@pytest.fixture
def refusal(source, twin8_command, tmp_path, monkeypatch):
    def refuse(*flags, content=TEXT, model=source):
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        flags = [path if each == "FILE" else each for each in flags]
        status, _, error = twin8_command("quantize", model, tmp_path / "out", *flags)
        assert (status, (tmp_path / "out").exists()) == (2, False)
        return error

    path = tmp_path / "text"
    monkeypatch.setattr(Entry, "read", lambda _: pytest.fail("a tensor was read"))
    return refuse


CALIBRATED = "--scheme", "int4", "--calibration", "FILE"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot read"),
        (" \n", "is empty"),
        ("a b c", "has only 3 tokens"),
        ("a é".encode("cp1252"), "is not text in UTF-8"),
        ("a b".encode("utf-16-le"), "is not text in UTF-8"),
        ('{"text": "a"}\n{"text": }', "not valid JSON: Expecting value: line 2"),
        ('{"text":\n"a"}\n\n{"prompt": "a"}', "line 4 of"),
        (lines({"text": ["a"]}), "must be a string, but is ['a']"),
        (lines({"messages": [{"from": "human"}]}), 'objects with a "role" and a "content"'),
        (lines({"messages": [{"role": "user", "content": 1}]}), "chat template refuses line 1"),
    ],
)
def test_a_bad_file_is_refused_before_any_weight_is_read(content, words, refusal):
    assert words in refusal(*CALIBRATED, content=content)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--calibration", "FILE"], "--calibration is for integers"),
        (["--group-size", 64], "--group-size is for integers"),
        (["--scheme", "int4", "--group-size", 128], "does not divide its width of 64"),
        (["--samples", 4], "add --calibration"),
        ([*CALIBRATED, "--samples", 0], "--samples must be from 1"),
        ([*CALIBRATED, "--sample-length", 102], "at most 101 tokens"),
    ],
)
def test_so_are_flags_that_do_not_fit(flags, words, refusal):
    assert words in refusal(*flags)


def test_so_is_a_model_without_a_tokenizer_that_fits(refusal, source, tmp_path):
    model = shutil.copytree(source, tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    assert "has no chat template" in refusal(*CALIBRATED, content=lines(CHAT), model=model)
    edit_json(model / "config.json", lambda config: config.update(vocab_size=12))
    assert "gives token 12, but the model has only 12" in refusal(*CALIBRATED, model=model)

    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (model / "tokenizer_config.json").write_text(json.dumps(own))
    (model / "tokenizer.json").unlink()
    assert "has no tokenizer" in refusal(*CALIBRATED, model=model)
    assert not (tmp_path / "ran").exists()
    (model / "tokenizer_config.json").unlink()
    edit_json(model / "config.json", lambda config: config.update(model_type="qwen2"))
    assert "has no tokenizer" in refusal(*CALIBRATED, model=model)


def test_the_command_equals_freeze_with_those_samples(source, twin8_command, tmp_path):
    (path := tmp_path / "text").write_text(TEXT, "utf-8")
    flags = "--scheme", "int4", "--group-size", 32, "--calibration", path
    status, told, notes = twin8_command("quantize", source, tmp_path / "out", *flags)
    assert status == 0
    assert "fills only 6 of 128 samples of 101 tokens" in notes
    assert "Calibrated on 606 tokens" in told
    tokens = torch.tensor([*map(WORDS.index, TEXT.split())]).view(6, 1, 100)
    batches = [*torch.nn.functional.pad(tokens, (1, 0))]
    twin8.freeze(model := twin8.load(source), "int4", group_size=32, calibration=batches)
    assert_identical(real_weights(twin8.load(tmp_path / "out")), real_weights(model))
