"""Checks a receipt by one teacher-forced pass."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from samebits import _native
from samebits.audit.receipt import Receipt, Record, config_sha256
from samebits.audit.record_checks import (
    conversation_difference,
    requested_difference,
    text_difference,
    token_difference,
)
from samebits.engine.jobs import forcing_job
from samebits.engine.llm import LLM, choose_gpu
from samebits.errors import InvalidArgument, naming
from samebits.files.hub import ModelName, Source, locate
from samebits.text.grammars import llguidance_version


@dataclass(frozen=True)
class Difference:
    generation: int
    """Its index in the receipt."""
    position: int
    """The index in `tokens` of the first one that is not confirmed."""
    kind: str
    """What differs there: "logits", "token", "logprob", "finish", "text" or "messages"."""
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
    ranks: int = 1,
    quant: str | None = None,
    cache: str | None = None,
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
        ranks=ranks,
        quant=quant or receipt.quant,
        cache=cache or receipt.cache,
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
    for option in ("quant", "cache"):
        if (loaded := getattr(llm, option)) != (stated := getattr(receipt, option)):
            raise InvalidArgument(f"the receipt has {option} {stated}, but the model has {option} {loaded}")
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


def _check_masks(record: Record, kind: str) -> None:
    """Another version may allow other tokens, so a difference in the draw then proves nothing."""
    is_other = record.settings.is_constrained and record.llguidance_version not in (
        None,
        llguidance_version(),
    )
    if is_other and kind in ("token", "logprob"):
        raise InvalidArgument(
            f"it is not confirmed with llguidance {llguidance_version()}, but was made with "
            f"{record.llguidance_version!r:.40}: install that version to judge it"
        )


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
    jobs = []
    for name, record in zip(names, records, strict=True):
        with naming(name):
            prompt = model._input(record.prompt_tokens, info.context_limit, "prompt_tokens")
            # A token outside the vocabulary differs from any choice, so its stand-in is never judged.
            forced = [token if 0 <= token < info.vocabulary else 0 for token in record.tokens]
            forced = forced[: info.context_limit + 1 - len(prompt)]
            recording = model._recording(hash_logits=True)
            jobs.append(forcing_job(model, name, prompt, forced, record.settings, recording))

    differences, prompts, texts = [], [], []
    for index, completion in enumerate(model._batcher.complete(model._checked(jobs))):
        record, name = records[index], names[index]
        answer = model._answer(record.prompt_tokens, completion.tokens, record.settings)
        prompt_text, text = model._prompt_text(record.prompt_tokens), answer.text
        found = (
            conversation_difference(record, model)
            or token_difference(record, completion, answer, info.context_limit)
            or requested_difference(record, completion)
            or text_difference(record, prompt_text, answer)
        )
        if found:
            position, kind, cause = found
            with naming(name):
                _check_masks(record, kind)
            place = f"position {position} of tokens ({len(record.prompt_tokens) + position} with the prompt)"
            where = ", ".join(filter(None, [name, None if kind in ("text", "messages") else place]))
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
