"""What transformers saves or loads has the same meaning here."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

import samebits
from samebits.audit.receipt import config_sha256
from support.checkpoints import Checkpoint, Stored, qwen2, vector_model, zeros
from support.exl3_checkpoints import seeded_qwen3
from support.hybrid_checkpoints import qwen3_5, qwen3_5_moe, qwen4_exp, wrapped
from support.moe_checkpoints import qwen2_moe, qwen3_moe
from support.reference import relative_error
from support.running import assert_load_refused, assert_same_bits, logits_of

TOKENS = list(range(3, 23))


def llama():
    return Checkpoint("llama")


def qwen3():
    return Checkpoint("qwen3")


def mistral():
    checkpoint = llama()
    checkpoint.config |= {
        "model_type": "mistral",
        "architectures": ["MistralForCausalLM"],
        "sliding_window": None,
    }
    return checkpoint


# Receipts store these, so no release may change one.
CONFIG_HASHES = {
    llama: "92563624725fd920",
    mistral: "18b93257462cda7d",
    qwen2: "c8d3617da6c09b23",
    qwen3: "bcca2d90da90786d",
    qwen2_moe: "c584400296593a0a",
    qwen3_moe: "0e509435b21c30ba",
    qwen3_5: "9bbd4fbaf80a3956",
    qwen3_5_moe: "28f250676d0efcc5",
    qwen4_exp: "5eb177ea3e7c9bdd",
}


def configured(checkpoint, **options):
    checkpoint.config |= options
    return checkpoint


@pytest.mark.parametrize("make", CONFIG_HASHES)
def test_saving_again_in_f32_keeps_the_meaning(make, saved, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(saved(make), dtype=torch.float32)
    model.save_pretrained(tmp_path / "wide")
    model.bfloat16().save_pretrained(tmp_path / "narrow")
    assert_same_bits(logits_of(tmp_path / "wide", TOKENS), logits_of(tmp_path / "narrow", TOKENS))
    hashes = [config_sha256(samebits.LLM(folder)) for folder in (saved(make), tmp_path / "wide")]
    assert [digest[:16] for digest in hashes] == [CONFIG_HASHES[make]] * 2


def test_a_receipt_replays_on_a_checkpoint_that_was_saved_again(saved, tmp_path):
    llm = samebits.LLM(saved(qwen3_moe))
    AutoModelForCausalLM.from_pretrained(llm.folder).save_pretrained(tmp_path)
    llm_again = samebits.LLM(tmp_path, tokenizer=llm.folder)
    assert llm_again.config != llm.config
    assert samebits.replay(samebits.Receipt.of(llm, llm.generate("Hi", 2)), llm_again)


def test_mimo_keeps_its_meaning_and_its_bits_when_it_is_saved_again(tmp_path):
    published = vector_model("mimo_v2_flash")
    AutoModelForCausalLM.from_pretrained(published).save_pretrained(tmp_path)
    assert config_sha256(samebits.LLM(tmp_path)) == config_sha256(samebits.LLM(published))
    assert_same_bits(logits_of(tmp_path, TOKENS), logits_of(published, TOKENS))


VARIANTS = {
    "mistral": mistral,
    "a window that spans the context": lambda: configured(mistral(), sliding_window=512),
    "tied, with a head of its own": lambda: configured(qwen3(), tie_word_embeddings=True),
    "tied, with only the head": lambda: configured(qwen3(), tie_word_embeddings=True).change(
        "model.embed_tokens", {".weight": None}
    ),
    "a matrix in f16": lambda: (each := llama()).change(
        "", {(name := each.linears[0] + ".weight"): Stored.of("F16", each.tensors[name].values)}
    ),
    "options for generation": lambda: configured(
        llama(), repetition_penalty=1.1, num_beams=2, bad_words_ids=[[1]]
    ),
    "labels": lambda: configured(llama(), id2label={"0": "A"}, label2id={"A": 0}, chunk_size_feed_forward=0),
    "code of its own": lambda: configured(llama(), auto_map={"AutoModel": "custom.Model"}),
    "a sharded trainer's class": lambda: configured(llama(), architectures=["FSDPLlamaForCausalLM"]),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_the_logits_are_those_of_transformers(name, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(VARIANTS[name]().save(tmp_path), dtype=torch.float32)
    expected = model(torch.tensor([TOKENS])).logits[0].detach().numpy()
    assert relative_error(logits_of(tmp_path, TOKENS), expected) < 0.03


def test_the_base_class_of_a_tied_model(saved, tmp_path):
    AutoModelForCausalLM.from_pretrained(saved(llama)).model.save_pretrained(tmp_path)
    assert_same_bits(logits_of(tmp_path, TOKENS), logits_of(saved(llama), TOKENS))


def test_the_newest_names(saved, tmp_path):
    renamed = configured(qwen4_exp(), layer_types=["linear_attention", "indexed_attention"] * 2)
    assert_same_bits(logits_of(renamed.save(tmp_path / "a"), TOKENS), logits_of(saved(qwen4_exp), TOKENS))
    scheme = json.loads(json.dumps(FineGrainedFP8Config().to_dict())) | {"expert_dtype": "fp8"}
    folder = configured(qwen3_moe().quantize(), quantization_config=scheme).save(tmp_path / "b")
    assert_same_bits(logits_of(folder, TOKENS), logits_of(saved(qwen3_moe), TOKENS, quant="fp8"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_state_dict_whose_ngram_shards_are_joined(dtype, tmp_path):
    llm = samebits.LLM(wrapped(qwen4_exp()).save(tmp_path / "old"))
    model = AutoModelForCausalLM.from_pretrained(
        qwen4_exp().save(tmp_path / "text"), dtype=dtype
    ).requires_grad_(False)
    model.lm_head.weight.mul_(2)
    before = llm.logits(TOKENS).logits_sha256
    llm.update_weights(state := model.state_dict())
    model.save_pretrained(tmp_path / "new")
    assert (
        before
        != llm.logits(TOKENS).logits_sha256
        == samebits.LLM(tmp_path / "new").logits(TOKENS).logits_sha256
    )
    [table] = [name for name in state if name.endswith("ngram_embedding.weight")]
    state[table][-1, -1] += 1
    with pytest.raises(samebits.InvalidArgument, match="n-gram table, which cannot be changed"):
        llm.update_weights(state)


def test_shards_may_repeat_a_table_that_was_stored_whole(saved, tmp_path):
    checkpoint = qwen4_exp()
    shards = [name for name in checkpoint.tensors if ".shard_" in name]
    whole = np.vstack([checkpoint.tensors.pop(name).array for name in shards])
    checkpoint.tensors[shards[0].replace("shard_0.", "")] = Stored("BF16", whole)
    llm = samebits.LLM(checkpoint.save(tmp_path / "whole"))
    llm.update_weights(saved(qwen4_exp))
    changed = qwen4_exp().change("", {shards[5]: zeros("BF16", len(whole) // len(shards), whole.shape[1])})
    with pytest.raises(samebits.InvalidArgument, match=r"shard_5\.weight belongs to an n-gram table"):
        llm.update_weights(changed.save(tmp_path / "changed"))


def test_exllamav3s_quantized_embeddings_are_refused_by_name(tmp_path):
    table = {".weight": None, ".trellis": zeros("I16", 256, 65), ".signs": zeros("F16", 1, 256)}
    folder = seeded_qwen3().change("model.embed_tokens", table).save(tmp_path)
    assert_load_refused(folder, "model.embed_tokens.trellis is a quantized embedding table")
