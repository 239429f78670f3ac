"""Four real processes, which form groups of each size and note what they see there."""

import contextlib
import copy
import datetime
import multiprocessing
import multiprocessing.connection
import os
import time
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import samebits as sb
import samebits.distributed as sharded

PROCESSES = 4
# Some do not start at process 0, so that a rank in the world cannot pass for one in its group.
GROUPS = {4: [0, 1, 2, 3], 3: [0, 1, 2], 1: [3], 2: [2, 3]}
TOKENS = [5, 200, 17, 3, 99, 254, 31, 8]
PREFILL = 6
TIMEOUT = 300


def run(folder, device, models):
    """Gives {group: [each rank's notes]}. `models` has each model's folder and options, by name."""
    # A fork shares the slow imports, but cannot use CUDA.
    context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
    context.set_forkserver_preload(["samebits.distributed.model"])
    processes = [context.Process(target=_main, args=(i, folder, device, models)) for i in range(PROCESSES)]
    deadline = time.monotonic() + TIMEOUT
    try:
        for process in processes:
            process.start()
        while (codes := {p.exitcode for p in processes}) != {0}:
            assert codes <= {None, 0}, "a rank failed"
            assert time.monotonic() < deadline, "the ranks did not finish"
            multiprocessing.connection.wait([p.sentinel for p in processes if p.exitcode is None], 1)
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
    return {
        name: [torch.load(folder / f"{name}-{rank}.pt") for rank in range(len(members))]
        for name, members in _groups(device).items()
    }


def _groups(device):
    return GROUPS | ({"nccl": [0]} if device == "cuda" else {})


def _main(process, folder, device, models):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, PROCESSES, process)
    groups = {
        name: dist.new_group(members, timeout, "nccl" if name == "nccl" else "gloo")
        for name, members in _groups(device).items()
    }
    for name, members in _groups(device).items():
        if process in members:
            ranks = sharded.Ranks(groups[name])
            with _collectives() as collectives:
                notes = {"pieces": _pieces(ranks, device)}
                notes |= {key: _model(ranks, device, *models[key]) for key in models if ":" not in key}
                notes["long_rows"] = _gathers_long_rows(ranks, device)
                notes["generated"] = _generated(ranks, device, models["moe"][0])
                notes["refusals"] = _refusals(ranks, device, models)
            torch.save(notes | {"collectives": sorted(collectives)}, folder / f"{name}-{ranks.rank}.pt")
    dist.destroy_process_group()


def _gathers_long_rows(ranks, device):
    widths = [2**22 + 5, 3, 0, 2**20 + 1][: ranks.size]
    whole = torch.arange(2 * sum(widths), dtype=torch.int32, device=device).view(2, -1)
    return torch.equal(ranks.gather(whole.split(widths, -1)[ranks.rank], widths), whole)


@contextlib.contextmanager
def _collectives():
    """Collects the name, dtype and device of those that are called."""
    seen = set()

    def spy(name):
        real = getattr(dist, name)

        def call(received, *arguments):
            seen.add((name, str(received.dtype), received.device.type))
            return real(received, *arguments)

        return call

    with mock.patch.multiple(dist, **{n: spy(n) for n in ("all_to_all_single", "all_gather_into_tensor")}):
        yield seen


def _model(ranks, device, folder, options):
    model = sharded.from_pretrained(folder, ranks.group, device=device, **options)
    ids = torch.tensor([TOKENS], device=device)
    before = model.ranks.bytes_received
    passes = [model(ids[:, :PREFILL])]
    received = model.ranks.bytes_received - before
    for place in range(PREFILL, len(TOKENS)):
        passes.append(model(ids[:, place : place + 1], past_key_values=passes[-1].past_key_values))
    storages = [tensor.untyped_storage() for tensor in model.state_dict(keep_vars=True).values()]
    return {
        "logits": torch.cat([step.logits[0] for step in passes]).cpu(),
        "received": received,
        "resident": sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()),
        "cached_heads": passes[-1].past_key_values.layers[0].keys.shape[1],
    }


def _generated(ranks, device, folder):
    original = sharded.from_pretrained(folder, ranks, device=device)
    model = copy.deepcopy(original)
    original.model.norm.weight.zero_()
    ids = torch.tensor([TOKENS[:5], [0, 0, *TOKENS[:3]]], device=device)
    options = {"attention_mask": ids != 0, "max_new_tokens": 3, "eos_token_id": None, "pad_token_id": 0}
    greedy = model.generate(ids, do_sample=False, output_logits=True, return_dict_in_generate=True, **options)
    torch.manual_seed(ranks.rank)
    sampled = model.generate(ids, do_sample=True, temperature=5.0, **options)
    return {
        "greedy": greedy.sequences.tolist(),
        "logits": torch.stack(greedy.logits, 1).cpu(),
        "sampled": sampled.tolist(),
        "packed": model(ids[:1].repeat(1, 2), position_ids=torch.arange(10)[None] % 5).logits[0].cpu(),
    }


def _normal(*shape, dtype=torch.bfloat16):
    return (torch.randn(shape) / 4).to(dtype)


def _weight(kind, inputs, outputs):
    if kind == "exl3":
        k, n = (size + -size % 128 for size in (inputs, outputs))
        trellis = torch.randint(-(2**15), 2**15, (k // 16, n // 16, 48), dtype=torch.int16)
        suh, svh, bias = (_normal(size, dtype=torch.float16) for size in (k, n, n))
        return sb.Exl3Weight(trellis, suh, svh, "mul1", bias, out_features=outputs)
    make = sb.Fp8Weight.quantize if kind == "fp8" else sb.DenseWeight
    return make(_normal(outputs, inputs), _normal(outputs))


def _pieces(ranks, device):
    """For each case, the sharded result and that of the plain op."""
    torch.manual_seed(0)
    pairs = {}
    for kind in ("dense", "fp8", "exl3"):
        for outputs, batch in [(600, (2, 3)), (130, (1,)), (2, (3,)), (512, (0,))]:
            weight, x = _weight(kind, 144, outputs), _normal(*batch, 144).to(device)
            got = sharded.ShardedLinear(weight, ranks, device)(x, torch.float32)
            pairs[f"{kind} linear of {outputs}"] = (
                got.cpu(),
                sb.linear(x, weight.to(device), torch.float32).cpu(),
            )
        pairs |= _expert_pairs(ranks, device, kind)
    return pairs


def _expert_pairs(ranks, device, kind):
    """Three experts, so that a fourth rank has none."""
    count, pieces, hidden = (3, 2, 203) if kind == "exl3" else (3, 1, 16)
    shapes = [(hidden, 128), (hidden, 128), (128, hidden)]
    lists = [[_weight(kind, *shape) for _ in range(count * pieces)] for shape in shapes]
    own = sharded.expert_shares(count, ranks.size)[ranks.rank]
    local = None
    if own:
        local = sb.Experts(*[w[own.start * pieces : own.stop * pieces] for w in lists], pieces=pieces).to(
            device
        )
    experts = sharded.ShardedExperts(local, count, ranks, pieces=pieces)
    whole = sb.Experts(*lists, pieces=pieces).to(device)
    routings = {
        "skips and repeats": [[2, 0, 1, 0], [-1, 2, count, 1], [-1, -1, -(2**31), -1], [1, 1, 2, 0]],
        "one busy rank": [[2, 2, 2, 2]],
        "no routes": [[-1, count, -1, -1]],
        "no tokens": [],
    }
    pairs = {}
    for name, routing in routings.items():
        ids = torch.tensor(routing, dtype=torch.int32).view(-1, 4)
        weights = torch.rand(ids.shape).masked_fill((ids < 0) | (ids >= count), torch.nan)
        x, extra = _normal(len(ids), hidden), {}
        if name == "skips and repeats":
            extra = {"shared": _normal(len(ids), hidden), "shared_gate": _normal(len(ids), 1)}
        moved = {key: tensor.to(device) for key, tensor in extra.items()}
        x, ids, weights = (tensor.to(device) for tensor in (x, ids, weights))
        got = experts(x, ids, weights, torch.float32, **moved)
        expected = sb.moe(x, whole, ids, weights, torch.float32, **moved)
        pairs[f"{kind} experts with {name}"] = got.cpu(), expected.cpu()
    return pairs


def _refusals(ranks, device, models):
    def load(name, **options):
        return sharded.from_pretrained(models[name][0], ranks, device=device, **options)

    model, ids = load("llama"), torch.tensor([TOKENS[:3]], device=device)
    x = torch.ones(2, device=device, requires_grad=True)
    attempts = {
        "architecture": lambda: load("bad:architecture"),
        "tensor": lambda: load("bad:tensor"),
        "quant": lambda: load("llama", quant="fp8" if ranks.rank == 1 else None),
        "inputs": lambda: model(torch.tensor([[7, int(ranks.rank == 1)]], device=device)),
        "packing": lambda: model(ids, cu_seq_lens_q=torch.tensor([0, 1 + int(ranks.rank == 1), 3])),
        "whole state": lambda: load("moe").load_state_dict(
            load_file(models["moe"][0] / "model.safetensors"), False
        ),
        "gradient": lambda: (x + ranks.gather(x, [2] * ranks.size)[:2]).sum().backward(),
        "saving": lambda: model.save_pretrained(models["bad:tensor"][0]),
        "share": lambda: sharded.ShardedExperts(None, 8, ranks),
        "widths": lambda: ranks.gather(torch.zeros(2), [3] * ranks.size),
    }
    texts = {}
    for name, attempt in attempts.items():
        try:
            attempt()
        except sb.Error as error:
            texts[name] = str(error)
    return texts
