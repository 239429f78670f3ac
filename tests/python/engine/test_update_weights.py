import numpy as np
import pytest

import samebits
from samebits import LLM
from support.checkpoints import Checkpoint, Stored
from support.running import skip_without_gpu

PROMPT = list(range(10, 80))  # More than a page, so that a stale prefix would be reused.
NORM = "model.norm.weight"


def answer(llm):
    return llm.generate(PROMPT, 4, stop_tokens=[])[0].logits_sha256


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return Checkpoint("qwen3").save(tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="module")
def trained():
    checkpoint = Checkpoint("qwen3")
    checkpoint.tensors = {name: Stored.of("BF16", t.values * 0.9) for name, t in checkpoint.tensors.items()}
    return checkpoint


@pytest.fixture(scope="module")
def new(trained, tmp_path_factory):
    return trained.save(tmp_path_factory.mktemp("new"))


@pytest.fixture(scope="module")
def arrays(trained):
    return {name: tensor.values.astype("f4") for name, tensor in trained.tensors.items()}


def through_one_buffer(arrays):
    buffer = np.empty(max(array.size for array in arrays.values()), "f4")
    for name, array in arrays.items():
        buffer[: array.size] = array.ravel()
        yield name, buffer[: array.size].reshape(array.shape)


@pytest.mark.parametrize(("form", "quant"), [("mapping", None), ("iterator", "fp8"), ("folder", None)])
def test_an_update_gives_the_bits_of_a_fresh_load(form, quant, old, new, arrays):
    llm = LLM(old, quant=quant)
    before = answer(llm)
    llm.update_weights({"mapping": arrays, "iterator": through_one_buffer(arrays), "folder": new}[form])
    assert before != answer(llm) == answer(LLM(new, quant=quant))


def test_requests_in_flight_finish_with_the_weights_that_they_began_with(old, new):
    llm = LLM(old)
    requests = [samebits.Request([5], max_tokens=1), PROMPT]
    results = llm.generate(requests, 4, stop_tokens=[], on_result=lambda *_: llm.update_weights(new))
    assert (results[1].logits_sha256, results[1].weights_version) == (answer(LLM(old)), 0)
    with pytest.raises(samebits.InvalidArgument, match="have been updated since"):
        samebits.Receipt.of(llm, results)
    assert samebits.replay(samebits.Receipt.of(llm, llm.generate([5], 2)), new)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (("nothing.weight", np.ones(2, "f4")), "no tensor .*nothing.weight"),
        (("lm_head.weight", np.ones((2, 2), "f4")), "has shape"),
        (("lm_head.weight", np.ones((256, 256), bool)), "unsupported dtype"),
        (("lm_head.weight", [1.0]), "must have __dlpack__"),
        ((NORM, np.ones(256, "f4")), "given twice"),
        ("lm_head.weight", "pairs of a name and a tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_update_writes_nothing(extra, cause, old):
    llm = LLM(old)
    before = llm.score([1, 2])
    with pytest.raises(samebits.InvalidArgument, match=cause):
        llm.update_weights([(NORM, np.zeros(256, "f4")), extra])
    assert (llm.score([1, 2]), llm.weights_version) == (before, 0)


@pytest.mark.parametrize("failure", [samebits.InvalidArgument, KeyboardInterrupt])
def test_an_iterator_that_stops_half_way_leaves_no_model_that_runs(failure, old, new, arrays):
    def broken():
        yield NORM, arrays[NORM]
        if failure is KeyboardInterrupt:
            raise failure
        yield "nothing.weight", arrays[NORM]

    llm = LLM(old)
    with pytest.raises(failure):
        llm.update_weights(broken())
    for use in (answer, lambda model: model.score([1, 2]), lambda model: model.logits([1, 2])):
        with pytest.raises(samebits.InvalidArgument, match=f"stopped half-way.*{NORM}"):
            use(llm)
    llm.update_weights(new)
    assert answer(llm) == answer(LLM(new))


def test_a_folder_of_another_model_is_refused(old, tmp_path):
    other = Checkpoint("qwen3")
    other.config["rope_parameters"]["rope_theta"] = 5
    with pytest.raises(samebits.InvalidArgument, match=r"another model's: rope_theta is 5\.0"):
        LLM(old).update_weights(other.save(tmp_path))


def test_a_receipt_names_the_f32_folder_that_a_trainer_saved(old, trained, tmp_path):
    wide = Checkpoint("qwen3")
    wide.tensors = {name: Stored.of("F32", tensor.values * 1.001) for name, tensor in trained.tensors.items()}
    (wide.save(tmp_path) / "tokenizer.json").unlink()
    llm = LLM(old)
    llm.update_weights(tmp_path)
    receipt = samebits.Receipt.of(llm, llm.generate("Hi", 4))
    assert (receipt.model, receipt.tokenizer) == (str(tmp_path), str(old))
    result = samebits.replay(receipt)
    assert (result.confirmed, result.text_verified, result.model) == (True, True, str(tmp_path))


@pytest.mark.parametrize("quant", [None, "fp8"])
@pytest.mark.parametrize("source", ["cpu", "cuda"])
def test_pytorch_updates_the_Gpu_without_new_graphs(source, quant, old, new, arrays):
    skip_without_gpu()
    torch = pytest.importorskip("torch")
    llm = LLM(old, device="cuda", quant=quant)
    before, stats = answer(llm), llm.stats()
    values = {name: torch.from_numpy(array).to(source, torch.bfloat16) for name, array in arrays.items()}
    parameters = {name: torch.nn.Parameter(torch.zeros_like(value)) for name, value in values.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        torch.cuda._sleep(400_000_000)  # So that the update starts before its tensors are written.
        for name, parameter in parameters.items():
            parameter.copy_(values[name])
        llm.update_weights(parameters)
    assert before != answer(llm) == answer(LLM(new, device="cpu", quant=quant))
    assert llm.stats().graph_captures == stats.graph_captures > 0
    assert llm.stats().graph_replays > stats.graph_replays
