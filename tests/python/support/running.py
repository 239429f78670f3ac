"""Ways to run samebits."""

import contextlib
import io
import json
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import samebits
import samebits.cli

COMMAND = [sys.executable, "-m", "samebits"]


def skip_without_gpu():
    if reason := samebits._native.why_gpu_unusable(0):
        pytest.skip(reason)


def logits_of(folder, tokens, chunk=512, device="cpu", **options):
    llm = samebits.LLM(folder, device=device, **options)
    rows = []
    llm.logits(tokens, rows.append, chunk=chunk)
    return np.frombuffer(b"".join(rows), "<f4").reshape(len(tokens), llm.info.vocabulary)


def assert_same_bits(got, expected):
    np.testing.assert_array_equal(got.view("<u4"), expected.view("<u4"))


def command_json(*arguments):
    """The result of a command that succeeds. It runs in this process, so a GPU starts up only once."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = samebits.cli.main([*map(str, arguments), "--json"])
    assert status == 0, f"samebits {' '.join(map(str, arguments))} exited with {status}"
    return json.loads(output.getvalue())


def assert_refused(capsys, arguments, cause):
    status = samebits.cli.main(list(map(str, arguments)))
    out, err = capsys.readouterr()
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def assert_load_refused(folder, cause):
    with pytest.raises(samebits.InvalidArgument, match=re.escape(cause)) as refusal:
        samebits.LLM(folder, device="cpu")
    assert "\n" not in str(refusal.value)


def start(*arguments):
    def allow_ctrl_c():  # A shell's background job inherits an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    line = [*COMMAND, *map(str, arguments), "--device", "cpu"]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=allow_ctrl_c)
