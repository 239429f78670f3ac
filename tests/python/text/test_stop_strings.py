"""An answer ends with the token that completes a stop string, however its tokens arrive."""

import random

import pytest
from test_text import WORDS, both_kinds, texts

import samebits
from support.conversations import ChatCheckpoint
from support.sample_tokenizers import save_model

# Random weights then write these few tokens: "one two", "three", "four\n\nfive", and some letters.
WORDY = {"temperature": 1, "stop_tokens": [], "logit_bias": dict.fromkeys([256, 257, 258, 64, 65], 12)}


def first_stop(text, stops):
    """Where the text is cut, by a search from each character."""
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ending, key=len)
            return text[: end - len(stop)], stop
    return text, None


@both_kinds
def test_pieces_join_to_the_text_before_the_first_stop(make, tmp_path):
    llm, generator = save_model(tmp_path, make), random.Random(0)
    prompt = llm.encode("abc", raw=True)
    for text in texts(WORDS, 400):
        whole = f" {text}{text[::-1]}"
        tokens = llm.encode("abc" + whole, raw=True)[len(prompt) :]
        starts = generator.choices(range(len(whole)), k=3)
        stops = [
            whole[at : at + generator.randrange(1, 6)] + generator.choice(["", "!", "!"]) for at in starts
        ]
        settings = samebits.Settings(stop=stops)
        answer, cut = llm._answer_text(prompt, settings), generator.randrange(len(tokens) + 1)
        streamed = answer.push(tokens[:cut]) + answer.push(tokens[cut:]) + answer.finish()
        assert (streamed, answer.stop_string) == first_stop(whole, stops)
        assert llm._answer(prompt, tokens, settings)[:3] == (streamed, answer.tokens, answer.stop_string)


@pytest.mark.parametrize("stop", ["\n\n", "e t", "veone t", "threethree", ["never", "oa", "ee"]], ids=repr)
def test_it_is_the_answer_of_that_many_tokens(stop, device, saved):
    llm, pieces = samebits.LLM(saved(ChatCheckpoint), device=device), []
    [long] = llm.generate("Hi", 200, seed=1, **WORDY)
    [got] = llm.generate("Hi", 200, seed=1, stop=stop, on_text=lambda _, text: pieces.append(text), **WORDY)
    assert (got.text, got.stop_string) == first_stop(long.text, got.settings.stop)
    assert (got.finish, "".join(pieces)) == ("stop_string", got.text)
    assert got.stop_string in llm.decode(got.tokens)
    assert got.stop_string not in llm.decode(got.tokens[:-1])
    [short] = llm.generate("Hi", len(got.tokens), seed=1, **WORDY)
    for key in ("tokens", "logits_sha256", "running_hashes", "logprobs", "sampled_logprobs"):
        assert getattr(got, key) == getattr(short, key)
    assert llm.generate("Hi", len(got.tokens), seed=1, stop=stop, **WORDY)[0].finish == "stop_string"
    assert samebits.replay(samebits.Receipt.of(llm, got), llm)


def test_drafts_and_batch_mates_change_nothing(device, saved):
    folder = saved(ChatCheckpoint)
    plain = samebits.LLM(folder, device=device)
    drafting = samebits.LLM(folder, device=device, draft=plain, draft_tokens=7, streams=5)
    options = WORDY | {"stop": "fivethree", "top_logprobs": 2}
    together = drafting.generate(["Hi"] * 12, 30, seed=range(12), **options)
    assert {each.finish for each in together} == {"stop_string", "max_tokens"}
    assert sum(each.accepted_tokens for each in together) > 0
    for seed, got in enumerate(together):
        [alone] = plain.generate("Hi", 30, seed=seed, **options)
        assert samebits.Receipt.of(plain, alone) == samebits.Receipt.of(drafting, got)


def test_a_stopped_request_leaves_the_engine(saved):
    llm = samebits.LLM(saved(ChatCheckpoint), device="cpu")
    [got] = llm.generate("Hi", 30_000, seed=1, stop="three", **WORDY)
    assert llm.stats().steps == len(got.tokens) < 100


def test_the_prompt_and_a_mere_start_stop_nothing(saved):
    llm = samebits.LLM(saved(ChatCheckpoint))
    [got] = llm.generate(
        "one two", 2, raw=True, logit_bias={257: 100}, stop=["two", "twothree", "threethree!"]
    )
    assert (got.text, got.finish, got.stop_string) == ("threethree", "max_tokens", None)
