"""Checks a receipt by one teacher-forced pass."""

import os
from dataclasses import dataclass

from samebits import _native
from samebits.errors import InvalidArgument
from samebits.llm import LLM, ModelName, choose_gpu, naming
from samebits.receipt import Receipt, Record, config_sha256


@dataclass(frozen=True)
class Difference:
    generation: int
    """Its index in the receipt."""
    position: int
    """The index in `tokens` of the first one that is not confirmed."""
    kind: str
    """What differs there: "logits", "token" or "finish"."""
    message: str


@dataclass(frozen=True)
class Replay:
    differences: list[Difference]
    """The first of each generation that has one."""
    texts: list[str | None]
    """Each generation's text, or None if it differs or the model has no tokenizer."""

    @property
    def confirmed(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.confirmed


def check_arithmetic(receipt: Receipt) -> None:
    if receipt.numerics_version != _native.NUMERICS_VERSION:
        raise InvalidArgument(
            f"the receipt has numerics version {receipt.numerics_version}, but samebits {_native.VERSION} "
            f"computes version {_native.NUMERICS_VERSION}: replay it with a release of its version"
        )


def device_for(receipt: Receipt, device: str) -> str:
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


def _check_model(receipt: Receipt, llm: LLM) -> None:
    if llm.info.profile != receipt.profile:
        raise _other_profile(receipt, llm.info.device, llm.info.profile)
    if llm.quant != receipt.quant:
        raise InvalidArgument(f"the receipt has quant {receipt.quant}, but the model has quant {llm.quant}")
    if (weights := llm.weights_sha256()) != receipt.weights_sha256:
        raise InvalidArgument(
            f"{llm.name} has other weights than the receipt: their hash is {weights[:16]}, "
            f"not {receipt.weights_sha256[:16]}"
        )
    if config_sha256(llm.config) != receipt.config_sha256:
        raise InvalidArgument(f"{llm.name} has the receipt's weights, but another config.json")


def _first_difference(
    record: Record, completion: _native.Completion, context_limit: int
) -> tuple[int, str, str] | None:
    """Its position, kind and cause."""
    hashes, choices, settings = completion.running_hashes, completion.choices, record.settings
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


def replay(
    receipt: Receipt | str | os.PathLike[str], model: LLM | ModelName | None = None, *, device: str = "auto"
) -> Replay:
    """Recomputes a receipt's generations. The result is true if it confirms them all.

    Args:
        model: By default, the one that the receipt names.
        device: Where to load it, unless it is an LLM.

    Raises:
        InvalidArgument: If the receipt cannot be judged: it is damaged, or of other weights, another config
            or another version or arithmetic profile.
    """
    receipt = receipt if isinstance(receipt, Receipt) else Receipt.load(receipt)
    check_arithmetic(receipt)
    if not isinstance(model, LLM):
        device = device_for(receipt, device)
        model = LLM(receipt.model if model is None else model, device=device, quant=receipt.quant)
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

    differences, texts = [], []
    for index, completion in enumerate(model._batcher.complete(requests)):
        record, name = records[index], names[index]
        if found := _first_difference(record, completion, info.context_limit):
            position, kind, cause = found
            place = f"position {position} of tokens ({len(record.prompt_tokens) + position} with the prompt)"
            differences.append(
                Difference(index, position, kind, f"{name + ', ' if name else ''}{place}: {cause}")
            )
        texts.append(None if found else model._text(record.prompt_tokens, record.tokens, record.finish))
    return Replay(differences, texts)
