"""Seeded mutations of good requests. scripts/fuzz runs the parser for longer, under atheris."""

import json
import random
from collections import Counter
from pathlib import Path

from support.chat_models import save_chat_model
from support.servers import CHAT, COMPLETIONS, served

SEEDS = Path(__file__).parents[3] / "fuzz/seeds/request"
PATHS = {"tools": CHAT, "chat": CHAT, "completion": COMPLETIONS}
ODD_VALUES = [
    *[None, True, False, 0, 1, -1, 2, 255, 2**31, 2**64, -(10**30), 10**400, 0.5, 1e-320, 1e39, "INFINITY"],
    *[
        "",
        " ",
        "\0",
        "\n",
        "é🦓",
        "\ud800",
        "<|im_end|>",
        "{{ 1 }}",
        "{",
        "1",
        "auto",
        "required",
        "string",
        "a" * 999,
    ],
    *[
        [],
        [[]],
        [None],
        [1, "a"],
        [""],
        {},
        {"": {}},
        {"$ref": "#"},
        {"type": "text"},
        {"messages": 1},
        "DEEP",
    ],
]
SPELLED = {'"INFINITY"': "1e999", '"DEEP"': '{"a":' * 150 + "1" + "}" * 150}


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []:
        yield value, key
        yield from places(value[key])


def mutated(seed, generator):
    if generator.random() < 0.15:
        start = generator.randrange(len(seed))
        return (
            seed[:start]
            + generator.randbytes(generator.randrange(3))
            + seed[start + generator.randrange(3) :]
        )
    body = json.loads(seed)
    (owner, key), (other_owner, other_key) = generator.choices(list(places(body)), k=2)
    kind = generator.random()
    if kind < 0.15:
        del owner[key]
    else:
        value = json.loads(json.dumps(other_owner[other_key])) if kind < 0.3 else generator.choice(ODD_VALUES)
        owner[key] = value
    for name in ("max_tokens", "max_completion_tokens"):  # Long answers would only take time.
        if name in json.loads(seed) and (
            body.get(name) is None or body[name] in (255, 2**31, 2**64, 10**400)
        ):
            body[name] = 1
    text = json.dumps(body)
    for stand_in, spelling in SPELLED.items():
        text = text.replace(stand_in, spelling)
    return text.encode()


def test_any_request_is_answered_or_refused_in_one_line(tmp_path):
    generator, statuses = random.Random(0), Counter()
    seeds = {path.name: path.read_bytes() for path in sorted(SEEDS.iterdir())}
    for family in ("qwen3", "qwen3.5"):
        with served(save_chat_model(tmp_path / family, family)) as client:
            for name, seed in seeds.items():
                path = PATHS.get(name, f"/{name}")
                assert client.ask(path, seed)[0] == 200
                for _ in range(len(seed) // 3):
                    status, answer = client.ask(path, body := mutated(seed, generator))
                    assert status in (200, 400, 404), (body, answer)
                    assert not isinstance(answer, list) or answer[-1] == "[DONE]", (body, answer)
                    statuses[status] += 1
            assert client.metrics()["queued_choices"] == 0
    assert min(statuses[200], statuses[400]) > 200
