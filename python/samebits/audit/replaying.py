"""Checks a receipt by one teacher-forced pass."""

import itertools
import math
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from samebits import _native
from samebits.audit.receipt import Receipt, Record, config_sha256
from samebits.engine.llm import LLM, choose_gpu
from samebits.errors import InvalidArgument, naming
from samebits.files.hub import ModelName, Source, locate


@dataclass(frozen=True)
class Difference:
    generation: int
    """Its index in the receipt."""
    position: int
    """The index in `tokens` of the first one that is not confirmed."""
    kind: str
    """What differs there: "logits", "token", "logprob", "finish" or "text"."""
    message: str


@dataclass(frozen=True)
class Replay:
    differences: list[Difference]
    """The first of each generation that has one."""
    texts: list[str | None]
    """Each generation's text, or None if it differs or the model has no tokenizer."""
    prompts: list[str | None]
    """Likewise its prompt, with the chat template's part."""
    text_verified: bool
    """Whether the receipt binds those. Otherwise they are only as this model's tokenizer reads the tokens."""
    model: str
    """The hub id or the folder that the weights were really loaded from."""
    commit: str | None
    weights_sha256: str

    @property
    def confirmed(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.confirmed


def _check_numerics(receipt: Receipt) -> None:
    if receipt.numerics_version > _native.NUMERICS_VERSION:
        raise InvalidArgument(
            f"the receipt has numerics version {receipt.numerics_version}, but samebits {_native.VERSION} "
            f"computes up to version {_native.NUMERICS_VERSION}: upgrade samebits"
        )


def _device_for(receipt: Receipt, device: str) -> str:
    """Refuses a device with other arithmetic than the receipt's. "auto" finds one that has it."""
    names = ["cuda", "cpu"] if choose_gpu(device) >= 0 and device == "auto" else [device]
    for name in names:
        if _native.arithmetic_profile(choose_gpu(name)) == receipt.profile:
            return name
    raise _other_profile(receipt, names[0], _native.arithmetic_profile(choose_gpu(names[0])))


def _other_profile(receipt: Receipt, device: str, profile: str) -> InvalidArgument:
    return InvalidArgument(
        f"the receipt has the arithmetic profile {receipt.profile!r}, but {device} computes {profile!r}"
    )


def _named_by(receipt: Receipt, name: str, commit: str | None, *, weights: bool = True) -> Source:
    """Since format 2, a name with a commit is a hub id, and any other is a folder."""
    is_folder = receipt.format_version > 1 and commit is None
    revision = None if os.path.isdir(name) else commit
    return locate(Path(name) if is_folder else name, revision, weights=weights)


def load_for(
    receipt: Receipt,
    model: ModelName | None = None,
    *,
    revision: str | None = None,
    tokenizer: ModelName | None = None,
    device: str = "auto",
    quant: str | None = None,
    numerics: int | None = None,
    load: Callable[..., LLM] = LLM,
) -> LLM:
    """The model to replay a receipt on. What is not given comes from the receipt."""
    _check_numerics(receipt)
    device = _device_for(receipt, device)
    if model is not None:
        source = locate(
            model,
            revision or (receipt.commit if model == receipt.model and not os.path.isdir(model) else None),
        )
    else:
        with naming("the receipt's model (--model names another)"):
            source = _named_by(receipt, receipt.model, revision or receipt.commit)
    lacks_tokenizer = not (source.folder / "tokenizer.json").is_file()
    if tokenizer is None and receipt.tokenizer is not None and (model is None or lacks_tokenizer):
        with naming("the receipt's tokenizer (--tokenizer names another)"):
            tokenizer = _named_by(receipt, receipt.tokenizer, receipt.tokenizer_commit, weights=False)
    return load(
        source,
        tokenizer=tokenizer,
        device=device,
        quant=quant or receipt.quant,
        numerics=numerics or receipt.numerics_version,
        copy_weights=False,  # A prefill computes for far longer than it reads, so a CPU needs only one layer.
    )


def _check_model(receipt: Receipt, llm: LLM) -> None:
    if llm.numerics != receipt.numerics_version:
        raise InvalidArgument(
            f"the receipt has numerics version {receipt.numerics_version}, but the model has {llm.numerics}"
        )
    if llm.info.profile != receipt.profile:
        raise _other_profile(receipt, llm.info.device, llm.info.profile)
    if llm.quant != receipt.quant:
        raise InvalidArgument(f"the receipt has quant {receipt.quant}, but the model has quant {llm.quant}")
    if (weights := llm.weights_sha256()) != receipt.weights_sha256:
        raise InvalidArgument(
            f"{llm.source.name} has other weights than the receipt: their hash is {weights[:16]}, "
            f"not {receipt.weights_sha256[:16]}"
        )
    if config_sha256(llm, receipt.format_version) != receipt.config_sha256:
        raise InvalidArgument(f"{llm.source.name} has the receipt's weights, but another config.json")
    if receipt.tokenizer_sha256 is not None and llm.tokenizer_sha256 != receipt.tokenizer_sha256:
        has = "another tokenizer than the receipt" if llm.has_tokenizer else "no tokenizer"
        raise InvalidArgument(f"{llm.tokenizer_source.name} has {has}, so the text cannot be confirmed")


def _is_same_float(claimed: list[float] | None, true: list[float], position: int) -> bool:
    """They are f32s. The tolerance is far below their spacing, and only allows for how JSON was parsed."""
    return claimed is None or math.isclose(claimed[position], true[position], rel_tol=1e-12)


def _first_difference(
    record: Record, completion: _native.Completion, context_limit: int
) -> tuple[int, str, str] | None:
    """Its position, kind and cause."""
    hashes, choices, settings = completion.running_hashes, completion.choices, record.settings
    logprobs = [
        (record.logprobs, completion.logprobs),
        (record.sampled_logprobs, completion.sampled_logprobs),
    ]
    finish = None
    for position, (token, digest) in enumerate(zip(record.tokens, record.running_hashes, strict=True)):
        if finish:
            return position, "finish", f"the receipt goes on, but these settings have ended it by {finish}"
        if not hashes[position].startswith(digest):
            suspects = "the hash was edited" if position else "the prompt or the hash was edited"
            return position, "logits", f"the logits differ: {suspects}, or other arithmetic made them"
        if choices[position] != token:
            cause = f"the receipt has token {token}, but the model chooses {choices[position]}"
            return position, "token", f"{cause}: the token or the sampling settings were edited"
        if not all(_is_same_float(claimed, true, position) for claimed, true in logprobs):
            return position, "logprob", "a log-probability differs: it or the sampling settings were edited"
        if token in settings.stop_tokens:
            finish = "stop_token"
        elif position + 1 == settings.max_tokens:
            finish = "max_tokens"
        elif len(record.prompt_tokens) + position == context_limit:
            finish = "context_limit"
    last = len(record.tokens) - 1
    if finish != record.finish:
        truth = f"end it by {finish}" if finish else "go on"
        return last, "finish", f"the receipt ends by {record.finish}, but these settings {truth}"
    if completion.logits_sha256 != record.logits_sha256:
        return last, "logits", "logits_sha256 is not the hash of the logits up to here: it was edited"
    return None


def _text_difference(record: Record, prompt: str | None, text: str | None) -> tuple[int, str, str] | None:
    for key, claimed, true in (("prompt_text", record.prompt_text, prompt), ("text", record.text, text)):
        if claimed is not None and claimed != true:
            same = len(list(itertools.takewhile(bool, map(operator.eq, claimed, true or ""))))
            return 0, "text", f"{key} is not what the tokens say, from character {same} on: it was edited"
    return None


def replay(
    receipt: Receipt | str | os.PathLike[str],
    model: LLM | ModelName | None = None,
    *,
    device: str = "auto",
    revision: str | None = None,
) -> Replay:
    """Recomputes a receipt's generations. The result is true if it confirms them all.

    Args:
        model: By default, the one that the receipt names, at its commit.
        device, revision: For loading it, unless it is an LLM.

    Raises:
        InvalidArgument: If the receipt cannot be judged: it is damaged, or of other weights, another config
            or tokenizer, or another version or arithmetic profile.
    """
    receipt = receipt if isinstance(receipt, Receipt) else Receipt.load(receipt)
    if not isinstance(model, LLM):
        model = load_for(receipt, model, revision=revision, device=device)
    _check_model(receipt, model)

    records, info = receipt.generations, model.info
    names = [f"generation {index}" if len(records) > 1 else None for index in range(len(records))]
    requests = []
    for name, record in zip(names, records, strict=True):
        with naming(name):
            prompt = model._input(record.prompt_tokens, info.context_limit, "prompt_tokens")
            # A token outside the vocabulary differs from any choice, so its stand-in is never judged.
            forced = [token if 0 <= token < info.vocabulary else 0 for token in record.tokens]
            forced = forced[: info.context_limit + 1 - len(prompt)]
            requests.append(
                model._forcing(prompt, forced, record.settings, model._recording(hash_logits=True))
            )

    differences, prompts, texts = [], [], []
    for index, completion in enumerate(model._batcher.complete(requests)):
        record, name = records[index], names[index]
        found, prompt_text, text = _first_difference(record, completion, info.context_limit), None, None
        if not found:
            prompt_text = model._prompt_text(record.prompt_tokens)
            text = model._text(record.prompt_tokens, record.tokens, record.finish)
            found = _text_difference(record, prompt_text, text)
        if found:
            position, kind, cause = found
            place = f"position {position} of tokens ({len(record.prompt_tokens) + position} with the prompt)"
            where = ", ".join(filter(None, [name, None if kind == "text" else place]))
            differences.append(Difference(index, position, kind, f"{where}: {cause}" if where else cause))
        prompts.append(None if found else prompt_text)
        texts.append(None if found else text)
    source = model.source
    return Replay(
        differences,
        texts,
        prompts,
        text_verified=receipt.tokenizer_sha256 is not None,
        model=source.name if source.commit else os.fspath(source.folder),
        commit=source.commit,
        weights_sha256=model.weights_sha256(),
    )
