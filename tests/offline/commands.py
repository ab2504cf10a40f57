"""Runs the commands in this process, which saves starting an interpreter for each."""

import contextlib
import io
import json
import os
from unittest import mock

from megatron_ckpt_fix import cli


def run(*words):
    """The exit status, and what went to each stream."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.dict(os.environ),
        mock.patch.object(cli, "apply"),
        mock.patch.object(cli.signal, "signal", lambda *_: None),
    ):
        return cli.main(list(map(str, words))), out.getvalue(), err.getvalue()


def report(*words):
    status, out, err = run(*words, "--json")
    assert not err, err
    return json.loads(out) | {"status": status}


def refusal(*words):
    status, out, err = run(*words)
    assert (status, out, err.count("\n")) == (2, "", 1), (status, out, err)
    return err


def findings(folder, *flags):
    """Each problem, by its kind."""
    found = report("check", folder, *flags)
    assert found["status"] == bool(found["findings"])
    assert all(each["cause"] and each["remedy"] for each in found["findings"])
    return {each["kind"]: each["problem"] for each in found["findings"]}


def differences(a, b, *flags):
    found = report("diff", a, b, *flags)
    assert found["status"] == (1 if found["differences"] else 2 if found["not_compared"] else 0)
    return {each.pop("key"): each for each in found["differences"]}
