"""Tiny trainable models, a loss, and its gradients by transformers' own code in f32."""

import copy
import datetime
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import samebits.transformers
from support.patched_models import SEQUENCES, load_unpatched, padded

TEMPERATURE = 0.7
# Two lengths that the backward pass pads separately, and a row with nothing to score.
ROWS = [SEQUENCES[0][:66], *SEQUENCES[1:]]
SHORT_ROWS = [SEQUENCES[1], SEQUENCES[0][:5]]


def trainable(folder, device="cpu", quant=None, **options):
    model = load_unpatched(folder, **options).to(device).train()
    assert samebits.transformers.patch(model, quant, trainable=True).exact
    return model


def scores_of(model, rows, side="left"):
    """Each row's log-probabilities, end to end."""
    batch = padded(rows, side, next(model.parameters()).device)
    mask = batch["attention_mask"].bool()
    is_scored = mask[:, 1:] & mask[:, :-1]
    found = samebits.transformers.logprobs(model, **batch, temperature=TEMPERATURE)
    assert not found[~is_scored].any()
    return found[is_scored]


def engine_scores(llm, rows):
    scores = llm.score([row for row in rows if len(row) > 1], temperature=TEMPERATURE)
    return torch.tensor([value for score in scores for value in score.sampled_logprobs])


def loss_of(scores):
    """Each token has its own weight, so gradients cannot change places unseen."""
    return (scores * torch.arange(len(scores), device=scores.device).cos()).sum()


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad.float().cpu() for name, weight in model.named_parameters()}


def errors(found, expected):
    assert found.keys() == expected.keys()
    return {name: float((found[name] - wanted).norm() / wanted.norm()) for name, wanted in expected.items()}


def assert_close(found, expected, bound):
    assert {name: error for name, error in errors(found, expected).items() if not error <= bound} == {}


class Reference:
    """transformers' model in f32 on the CPU, which runs one sequence at a time.

    It takes the patched model's choice of experts, which a rounding can flip. A quantized layer gives the
    patched one's values, with its own gradient: that is what passing straight through means.
    """

    def __init__(self, folder, patched):
        self.model = load_unpatched(folder, dtype=torch.float32, experts_implementation="eager")
        self.model.load_state_dict(patched.state_dict())
        self._patched, self._seen = copy.deepcopy(patched), {}
        for name, module in self._patched.named_modules():
            description = getattr(module, "description", "")
            if description.endswith("router") or description.startswith("FP8"):
                self._follow(name, module, self.model.get_submodule(name))

    def _follow(self, name, leader, follower):
        def with_value(own, value):
            return own + (value.cpu().view(own.shape) - own).detach()

        def follow(_module, _args, output):
            if not isinstance(output, tuple):
                return with_value(output, self._seen[name])
            logits, ids = output[0], self._seen[name][2].cpu().long()
            weights = logits.softmax(1).gather(1, ids)
            renormalizes = getattr(follower, "norm_topk_prob", True)
            logits = with_value(logits, self._seen[name][0])  # The routers' loss chooses again.
            return logits, weights / weights.sum(1, keepdim=True) if renormalizes else weights, ids

        def record(module, args, output):
            if len(args) == 5:  # The patched experts add the shared one themselves.
                output = output - args[3] * args[4].sigmoid()
            self._seen[name] = output

        leader.register_forward_hook(record)
        follower.register_forward_hook(follow)

    def __call__(self, tokens, **options):
        ids = torch.tensor([tokens])
        with torch.no_grad():
            self._patched(ids.to(self._patched.device), logits_to_keep=1)
        return self.model(ids, use_cache=False, **options)

    def log_softmax(self, tokens):
        return (self(tokens).logits[0, :-1] / TEMPERATURE).log_softmax(1)

    def gradients(self, rows):
        scores = [self.log_softmax(row)[range(len(row) - 1), row[1:]] for row in rows if len(row) > 1]
        return gradients(self.model, loss_of(torch.cat(scores)))


def train_on_rank(rank, folder, checkpoint):
    """One of two processes on the CPU. It notes its row's scores, and the ranks' mean gradients."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), 2, rank)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))

    def sharded(**policy):
        model = trainable(checkpoint, dtype=torch.float32)
        model.gradient_checkpointing_enable()
        for part in (*model.model.layers, model.lm_head, model):
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(**policy))
        return model

    notes = {}
    for name, model in {
        "DDP": torch.nn.parallel.DistributedDataParallel(trainable(checkpoint)),
        "FSDP2": sharded(),
        "FSDP2 in bf16": sharded(param_dtype=torch.bfloat16, cast_forward_inputs=False),
    }.items():
        for _ in range(2):  # DDP finds out in the second step that a gradient was missing in the first.
            model.zero_grad()
            scores = scores_of(model, [SHORT_ROWS[rank]])
            loss_of(scores).backward()
        found = {key.removeprefix("module."): weight.grad for key, weight in model.named_parameters()}
        whole = {key: (part if name == "DDP" else part.full_tensor()).float() for key, part in found.items()}
        notes[name] = scores.detach(), whole
    try:
        scores_of(sharded(param_dtype=torch.bfloat16), SHORT_ROWS)
    except samebits.InvalidArgument as error:
        notes["refusal"] = str(error)
    torch.save(notes, folder / f"{rank}.pt")
    dist.destroy_process_group()
