"""2,000 requests from 200 clients, of which many misbehave."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import samebits
from support.chat_models import save_chat_model
from support.servers import CHAT, COMPLETIONS, answer_of, started, user, wait_until

CLIENTS, WAVES, WAVE_SIZE = 200, 8, 250
MANNERS = ["whole"] * 4 + ["streamed"] * 3 + ["slow", "leaves", "malformed"]


def random_request(generator):
    """Half start alike, so prefixes are shared. Words recur, or the tokenizer's cache would be filling."""
    text = generator.choice(["", "ab " * 27]) + " ".join(generator.choices("abc", k=generator.randint(1, 15)))
    settings = {"max_tokens": generator.randint(1, 24), "seed": generator.getrandbits(32)}
    settings |= {"temperature": generator.choice([0, 0.8])}
    settings |= generator.choice([{}, {}, {"stop": list("aeiou")}, {"frequency_penalty": 1, "min_p": 0.1}])
    return generator.choice([text, user(text)]), settings, generator.choice(MANNERS)


def solo_hash(llm, prompt, settings, manner):
    if manner in ("leaves", "malformed"):
        return None
    [generation] = (
        llm.generate(prompt, raw=True, **settings)
        if isinstance(prompt, str)
        else llm.chat([prompt], **settings)
    )
    return generation.logits_sha256


def served_hash(client, prompt, settings, manner):
    path, body = (
        (COMPLETIONS, {"prompt": prompt}) if isinstance(prompt, str) else (CHAT, {"messages": prompt})
    )
    body |= settings | {"receipt": True, "stream": manner != "whole"}
    if manner == "malformed":
        content = json.dumps(body).encode()
        assert client.ask(path, content[: settings["seed"] % len(content)])[0] == 400
        return None
    if manner == "leaves":
        connection = client.send(path, body | {"max_tokens": 300, "ignore_eos": True, "stop": None})
        if settings["seed"] % 2:
            with connection.getresponse() as response:
                response.read(500)
        connection.close()
        return None
    if manner == "slow":
        with client.send_without_reading(path, body) as connection:
            text = b""
            while piece := connection.recv(512):
                text += piece
                time.sleep(0.02)
        return json.loads(text.split(b"\n\ndata: ")[-2])["receipt"]["logits_sha256"]
    status, answer = answer_of(client.send(path, body))
    assert status == 200
    return (answer if manner == "whole" else answer[-2])["receipt"]["logits_sha256"]


def test_every_answer_has_its_solo_hash_and_memory_is_flat(device, tmp_path):
    generator, folder = random.Random(0), save_chat_model(tmp_path)
    alone = samebits.LLM(folder, device="cpu", streams=1, reuse_prefixes=False)
    memory, manners = [], Counter()
    options = "--cache-tokens", 2048, "--draft", "ngram", "--draft-tokens", 4
    with (
        started(folder, *options, device=device, environment={"OMP_NUM_THREADS": "1"}) as client,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        for _ in range(WAVES):
            wave = [random_request(generator) for _ in range(WAVE_SIZE)]
            hashes = list(clients.map(lambda request: served_hash(client, *request), wave))
            assert hashes == [solo_hash(alone, *request) for request in wave]
            wait_until(lambda: client.metrics()["queued_choices"] == client.metrics()["running_choices"] == 0)
            memory.append(client.metrics()["process_resident_memory_bytes"])
            manners.update(manner for *_, manner in wave)
        metrics = client.metrics()
        client.process.terminate()
        assert client.process.communicate(timeout=30) == ("", "")

    print(manners, metrics["preemptions_total"], [round(each / 2**20, 1) for each in memory])
    assert metrics["requests_total 400"] == manners["malformed"]
    assert metrics["requests_total 499"] > manners["leaves"] / 2
    assert metrics["reused_tokens_total"] > 0
    assert metrics["cache_used_tokens"] == 0
    assert memory[-1] - memory[2] < (2**21 if device == "cpu" else 2**26)  # A GPU is still capturing graphs.
