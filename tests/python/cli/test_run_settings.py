"""`run` offers what `chat` and `generate` do, as flags and as keys of a line."""

import json

import pytest

import samebits
import samebits.cli
from support.conversations import ChatCheckpoint, conversation
from support.running import assert_refused, command_json

SETTINGS = {"max_tokens": 9, "temperature": 1, "seed": 3, "min_p": 0.1, "repetition_penalty": 1.2, "n": 2}
SETTINGS |= {"presence_penalty": -0.5, "frequency_penalty": 0.3, "logit_bias": {"64": 2}, "top_logprobs": 2}
SETTINGS |= {"json_schema": {"type": "string", "pattern": "^[ab]{30}$"}, "template_options": {"note": "é"}}
SETTINGS |= {"tools": [{"type": "function", "function": {"name": "f"}}], "cache_salt": "a", "stop": "aa"}
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.fixture
def folder(saved):
    return saved(ChatCheckpoint)


def lines(tmp_path, *values):
    (path := tmp_path / "prompts.jsonl").write_text("".join(f"{json.dumps(value)}\n" for value in values))
    return path


def flags(settings):
    spelled = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
    return [f"--{key.replace('_', '-')}={value}" for key, value in spelled.items()]


def test_flags_and_keys_give_what_python_gives(folder, tmp_path):
    llm, receipt = samebits.LLM(folder), tmp_path / "receipt.json"
    wanted = samebits.Receipt.of(llm, llm.chat(MESSAGES, prompt_logprobs=True, **SETTINGS))
    (tmp_path / "schema.json").write_text(json.dumps(SETTINGS["json_schema"], indent=2), "utf-16")
    by_flags = ["--prompt", "Hi", "--system", "Be brief.", "--prompt-logprobs"]
    by_flags += flags(SETTINGS | {"json_schema": str(tmp_path / "schema.json")})
    by_keys = ["--prompts", lines(tmp_path, {"messages": MESSAGES, "prompt_logprobs": True} | SETTINGS)]
    for arguments in (by_flags, by_keys):
        results = command_json("run", folder, *arguments, "--receipt", receipt)["results"]
        assert samebits.Receipt.load(receipt) == wanted
        for sample, (result, record) in enumerate(zip(results, wanted.generations, strict=True)):
            assert result["sample"] == sample
            for key in ("text", "stop_string", "top_logprobs", "prompt_logprobs", "settings"):
                assert result.get(key) == record.fields().get(key)
    assert command_json("replay", receipt)["confirmed"]


def test_a_line_overrides_a_flag_with_nothing_and_an_empty_cell_does_not(folder, tmp_path):
    prompts = lines(
        tmp_path, {"prompt": "a", "stop": [], "n": 1}, {"prompt": "a", "stop": "", "messages": ""}
    )
    results = command_json("run", folder, "--prompts", prompts, "--stop", "x", "--stop", "y", "--n", 2)[
        "results"
    ]
    assert [each["settings"].get("stop") for each in results] == [None, ["x", "y"], ["x", "y"]]


def test_the_text_has_a_table_for_the_prompt_and_one_for_the_answer(folder, capsys):
    options = ["--prompt", "ab", "--raw", "--max-tokens=1", "--top-logprobs=2", "--prompt-logprobs"]
    assert samebits.cli.main(["run", str(folder), *options]) == 0
    [answer] = samebits.LLM(folder).generate("ab", 1, raw=True, top_logprobs=2, prompt_logprobs=True)
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()[-4:]]
    assert rows[0] == ["prompt_token", "logprob", "top_logprobs"]
    assert rows[1][:2] == ["65", f"{answer.prompt_logprobs[0]:.9g}"]
    assert rows[2] == ["token", "logprob", "sampled_logprob", "top_logprobs"]
    assert [int(pair.split(":")[0]) for pair in rows[3][3].split()] == list(answer.top_logprobs[0])


@pytest.mark.parametrize("seed", [[], ["--seed", 5]], ids=["unseeded", "seeded"])
def test_samples_resume_one_by_one(seed, folder, tmp_path, capsys):
    messages, tools, _ = conversation(lambda: "a")
    line, out = {"messages": messages, "tools": tools, "n": 3, "logit_bias": {"7": 1}}, tmp_path / "out.jsonl"
    arguments = ["run", folder, "--prompts", lines(tmp_path, line, "Hi"), "--out", out, *seed]
    arguments += ["--temperature", 1, "--max-tokens", 3, "--stop", "x", "--top-logprobs", 1]
    first = command_json(*arguments)
    assert len({each["settings"]["seed"] for each in first["results"][:3]}) == 3
    whole = out.read_text()
    out.write_text(whole.splitlines(keepends=True)[1])
    resumed = command_json(*arguments)
    assert [each["prompt_seconds"] is None for each in resumed["results"]] == [False, True, False, False]
    assert out.read_text() == whole
    assert command_json("replay", out)["generation_count"] == 4

    capsys.readouterr()
    assert_refused(capsys, [*arguments, "--min-p", 0.1], "has other settings")
    assert_refused(capsys, [*arguments, "--template-options", '{"note": "b"}'], "has another prompt")
    assert out.read_text() == whole


@pytest.mark.parametrize(
    ("line", "options", "cause"),
    [
        ({"messages": [{"role": "robot", "content": ""}]}, [], "line 1: message 0: role must be one of"),
        ({"messages": MESSAGES, "prompt": "a"}, [], 'but has "prompt", "messages"'),
        ({"prompt": "a", "n": 5000}, [], "line 1: n must be at most 4096"),
        ({"prompt": "a", "enable_thinking": False}, [], 'use "template_options"'),
        ({"prompt": "a", "json_schema": {"not": {}}}, [], "line 1: json_schema cannot be enforced"),
        ({"prompt": [1], "tools": [{}]}, [], "line 1: tools and template_options need the chat template"),
        ("a", ["--raw", "--system", "b"], "line 1: --system needs the chat template"),
        ("a", ["--json-schema", "{"], "--json-schema: not valid JSON"),
        ("a", ["--tools", "missing.json"], "--tools: cannot read missing.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(line, options, cause, folder, tmp_path, capsys):
    assert_refused(capsys, ["run", folder, "--prompts", lines(tmp_path, line), *options], cause)


def test_a_receipt_does_not_overwrite_the_schema(folder, tmp_path, capsys):
    (path := tmp_path / "schema.json").write_text("{}")
    arguments = ["run", folder, "--prompt", "a", "--json-schema", path, "--receipt", path]
    assert_refused(capsys, arguments, "--receipt would overwrite the file of --json-schema")
