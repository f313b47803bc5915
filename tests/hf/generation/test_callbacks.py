"""What `generate` calls between steps: logits processors, stopping criteria and streamers."""

import pytest
import torch

from tests.hf.fused.support import in_one_process
from tests.hf.generation.support import PROMPT, assert_right, cache_in, error_of, frozen, generate

pytestmark = in_one_process


def test_sampling_processors_and_streamers_see_what_they_did(where, counts, monkeypatch):
    class Recorder(list):
        put = list.append

        def end(self):
            self.append("end")

    def run():
        seen, streamer = [], Recorder()
        torch.manual_seed(3)
        processors = [lambda ids, scores: seen.append(ids.shape[1]) or scores]
        options = {"do_sample": True, "repetition_penalty": 1.3, "top_p": 0.9, "eos_token_id": 5}
        made = generate(
            model, PROMPT[:1], streamer=streamer, logits_processor=processors, **options
        )
        assert torch.equal(torch.cat([x.flatten() for x in streamer[:-1]]), made.sequences[0].cpu())
        assert seen == [*range(7, made.sequences.shape[1])]
        return made

    model = frozen(where=where)
    with_graph = run()
    monkeypatch.setenv("TWIN8_GRAPHS", "0")
    without = run()
    assert counts["captures"] == 1
    wasted = len(without.logits) < 8  # the text ended early, after one more replay had started
    assert counts["steps"] == 2 * (len(without.logits) - 1) == 2 * (counts["replays"] - wasted + 1)
    assert torch.equal(with_graph.sequences, without.sequences)
    assert all(map(torch.equal, with_graph.logits, without.logits))


class Streamer:
    def __init__(self, put):
        self.put = put

    def end(self):
        pass


def test_a_replay_starts_before_the_loop_waits_for_the_token(where, counts):
    model, started = frozen(where=where), []
    generate(model, PROMPT[:1], streamer=Streamer(lambda _: started.append(counts["replays"])))
    assert started == [0, 0, 0, 2, 3, 4, 5, 6, 6]  # the prompt, and then each new token


@pytest.mark.parametrize("kv_cache", [None, "fp8"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_step_past_the_end_leaves_no_trace(where, counts, monkeypatch, family, kv_cache):
    def run():
        ends = [lambda ids, _: ids[:, 0] * 0 + ids.shape[1] > 11]
        first = generate(model, new=20, stopping_criteria=ends)
        assert cache_in(first).get_seq_length() == 11
        prompt = torch.cat((first.sequences[:, :-1].cpu(), PROMPT[:, :1]), 1)
        return *first.logits, *generate(model, prompt, new=2, cache=cache_in(first)).logits

    model = frozen(family, where=where, kv_cache=kv_cache)
    with_graph = run()
    assert (counts["steps"], counts["replays"]) == (5, 4)
    monkeypatch.setenv("TWIN8_GRAPHS", "0")
    assert all(map(torch.equal, with_graph, run()))


def test_a_token_that_changes_after_its_step_has_started_is_followed(where, counts):
    def replace(_):
        if seen and seen[-1].shape[1] == 12:
            seen[-1][:, -1] = seen[-1][:, -1] % 7 + 1

    model, seen = frozen(where=where), []
    keep = [lambda ids, _: seen.append(ids) or ids[:, 0] < 0]
    assert_right(model, generate(model, streamer=Streamer(replace), stopping_criteria=keep))
    assert (counts["steps"], counts["replays"]) == (7, 7)


def test_stop_strings_keep_the_graph(where, counts, transformers):
    tokenizers = pytest.importorskip("tokenizers")
    letters = [*"abcdef", *map(chr, range(0x400, 0x400 + 58))]
    by_letter = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, [])
    )
    by_letter.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=by_letter)
    model = frozen(where=where)
    whole = generate(model, PROMPT[:1]).sequences[0]
    counts.clear()
    made = generate(
        model, PROMPT[:1], stop_strings=tokenizer.decode(whole[5:12]), tokenizer=tokenizer
    )
    assert torch.equal(made.sequences[0], whole[:12])
    assert (counts["steps"], counts["captures"]) == (4, 1)


def test_a_callback_may_change_the_cache(where, counts, transformers):
    def silence(ids, scores):
        if ids.shape[1] == 10:
            cache.layers[0].values = cache.layers[0].values * 0
        return scores

    model, cache = frozen(where=where), transformers.DynamicCache()
    assert error_of(model, generate(model, new=12, cache=cache, logits_processor=[silence])) > 0.1
    assert not cache.layers[0].values[:, :, :10].any()
    assert counts["captures"] == 2


def test_an_interrupted_call_leaves_a_whole_cache(where, transformers):
    def interrupt(ids, scores):
        if ids.shape[1] == 11:
            raise KeyboardInterrupt
        return scores

    model, cache = frozen(where=where), transformers.DynamicCache()
    with pytest.raises(KeyboardInterrupt):
        generate(model, cache=cache, logits_processor=[interrupt])
    assert {layer.keys.shape[2] for layer in cache.layers} == {11}
    assert_right(model, generate(model))
