import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import samebits
from support.checkpoints import Checkpoint
from support.hybrid_checkpoints import qwen3_5
from support.reference import relative_error
from support.running import logits_of

TOKENS = [position * 101 % 256 for position in range(100)]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def with_yarn(checkpoint, **options):
    rope = checkpoint.config.pop("rope_parameters", None) or {
        "rope_theta": checkpoint.config.pop("rope_theta")
    }
    kept = {key: value for key, value in rope.items() if key in ("rope_theta", "partial_rotary_factor")}
    checkpoint.config |= {"rope_scaling": None, "rope_parameters": kept | YARN | options}
    return checkpoint


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: Checkpoint("llama"), {"attention_factor": 1.3, "beta_fast": 4, "beta_slow": 2}),
        (lambda: Checkpoint("qwen3"), {}),
        (qwen3_5, {}),
    ],
)
def test_the_logits_are_those_of_transformers(make, options, device, tmp_path):
    folder = with_yarn(make(), **options).save(tmp_path / "yarn")
    wanted = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([TOKENS])).logits[
        0
    ]
    error = relative_error(logits_of(folder, TOKENS, device=device), wanted.detach().numpy())
    assert 3 * error < relative_error(
        logits_of(make().save(tmp_path / "plain"), TOKENS), wanted.detach().numpy()
    )
    assert error < 0.03


def test_it_lengthens_the_context(tmp_path):
    checkpoint = with_yarn(Checkpoint("qwen3"))
    checkpoint.config["max_position_embeddings"] = 40
    assert samebits.LLM(checkpoint.save(tmp_path)).info.context_limit == 128


def test_the_table_has_the_angles_of_transformers_at_deepseeks_sizes():
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
    config = AutoConfig.for_model("llama", head_dim=64, max_position_embeddings=163840, rope_parameters=rope)
    frequencies, factor = ROPE_INIT_FUNCTIONS["yarn"](config)
    angles = (torch.arange(5000.0)[:, None] * frequencies).double()
    table = samebits.make_rope_table(5000, 64, yarn=samebits.YarnScaling(40, 4096))
    torch.testing.assert_close(
        table.double(), torch.cat([angles.cos(), angles.sin()], 1) * factor, atol=1e-3, rtol=0
    )
