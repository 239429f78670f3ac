"""TRL's GRPO trainer, with the engine's rollouts and a forward pass that has their bits."""

import inspect
import math
import warnings
from collections import Counter
from typing import Any

import torch
from transformers import PreTrainedModel
from trl.extras.profiling import profiling_context
from trl.trainer import grpo_trainer
from trl.trainer.grpo_config import GRPOConfig

from samebits.errors import InvalidArgument, naming
from samebits.transformers import patch
from samebits.transformers.scoring import score
from samebits.trl import refusals
from samebits.trl.rollouts import Rollouts

GAP = "logprob_gap"


class GRPOTrainer(grpo_trainer.GRPOTrainer):
    """It takes the arguments of TRL's, and patches the model in place.

    Its logs have `logprob_gap`: the largest difference between a token's log-probability in the rollout and
    in the trainer, with the same weights. It is 0.

    Args:
        quant: With "fp8", both sides quantize the matrices of the layers. Master weights stay as they are.
    """

    model: PreTrainedModel
    args: GRPOConfig

    def __init__(self, *arguments: Any, quant: str | None = None, **keywords: Any) -> None:
        given = inspect.signature(super().__init__).bind(*arguments, **keywords).arguments
        refusals.check_arguments(given)
        pads_for_cudnn = given.get("args") is None or given["args"].pad_to_multiple_of == "auto"
        super().__init__(*arguments, **keywords)
        if pads_for_cudnn:  # Ours takes any length.
            self.pad_to_multiple_of = self.args.pad_to_multiple_of = None

        refusals.check_launch(self.accelerator)
        refusals.check_model(self.model, self.accelerator.mixed_precision)
        patch(self.model, quant, trainable=True)
        self._rollouts = Rollouts(self.model, quant)
        if self.ref_model is not None:
            with naming("the reference model that beta needs"):
                refusals.check_model(self.ref_model, self.accelerator.mixed_precision)
                # As the policy, so that equal weights have no divergence, and sync_ref_model can mix them.
                patch(
                    self.ref_model.requires_grad_(False),
                    quant,
                    trainable=True,
                    numerics=self._rollouts.llm.numerics,
                )
        self._batches_drawn: Counter[str] = Counter()
        self._last_logprobs = torch.empty(0)

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        self._batches_drawn.clear()
        return super().train(*arguments, **keywords)

    def _generate(self, prompts: list[Any]) -> Any:
        with self._rollouts.turn():
            return super()._generate(prompts)

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: object, num_generations: int
    ) -> tuple[list[list[int]], list[list[float]], None]:
        """TRL has repeated each prompt already. After tool calls, it asks again."""
        if images is not None:
            raise InvalidArgument("images are not supported: the engine runs text only")
        # A checkpoint has the step, so a resumed run draws what an unbroken one would.
        place = f"{self.args.seed} {self.accelerator.process_index} {self._mode} {self.state.global_step}"
        self._batches_drawn[place] += 1
        with profiling_context(self, "samebits.generate"):
            rollouts = self._rollouts.sample(
                prompt_ids,
                f"{place} {self._batches_drawn[place]}",
                self.max_completion_length,
                self.temperature,
                [token for token in self.eos_token_ids if token is not None],
            )
        return [each.tokens for each in rollouts], [each.sampled_logprobs for each in rollouts], None

    def _get_per_token_logps_and_entropies(
        self,
        model: torch.nn.Module,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        images: None = None,
        sampling_mask: None = None,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        options = {"output_router_logits": True} if compute_aux_loss else {}
        rows = batch_size or len(input_ids)
        parts = [
            score(
                model, ids, mask, self.temperature, last=logits_to_keep, entropies=compute_entropy, **options
            )
            for ids, mask in zip(torch.split(input_ids, rows), torch.split(attention_mask, rows), strict=True)
        ]
        logprobs, entropies, aux_losses = zip(*parts, strict=True)
        joined = torch.cat(logprobs)
        self._last_logprobs = joined.detach()
        return (
            joined,
            torch.cat(entropies) if compute_entropy else None,
            torch.stack(aux_losses).mean() if compute_aux_loss else None,
        )

    def _compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any]) -> Any:
        loss = super()._compute_loss(model, inputs)  # type: ignore[no-untyped-call]
        # Where rollouts outlive an update, TRL has scored them with the weights that drew them.
        logprobs = inputs.get("old_per_token_logps", self._last_logprobs)
        is_drawn = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
        gaps = (logprobs - inputs["sampling_per_token_logps"]).abs().where(is_drawn, 0)
        # TRL leaves NaN out of its logs.
        gap = self.accelerator.gather(gaps.nan_to_num(math.inf, math.inf).max()).max().item()
        self._metrics[self._mode][GAP].append(gap)
        if gap:
            warnings.warn(
                f"at step {self.state.global_step + 1}, the trainer's log-probabilities differ from the "
                f"rollouts' by up to {gap:.3g}",
                RuntimeWarning,
                stacklevel=1,
            )
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        metrics = self._metrics[self._mode]
        if GAP in metrics:
            metrics[GAP] = [max(metrics[GAP])]  # TRL would take the mean.
        super().log(logs, start_time)
