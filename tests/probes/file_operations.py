"""Calls back before each change that this process makes in a folder, so that it can be killed.

As a script, it takes a folder, a number and a command of ours, and dies at that change.
"""

import itertools
import os
import signal
import sys

_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.truncate")


def before_each(folder, call):
    def audit(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        is_in_rmtree = event == "os.remove" and arguments[1] != -1  # It gives only the name.
        if is_in_rmtree or ((writes or event in _CHANGES) and f"{folder}/" in str(arguments[0])):
            call()

    sys.addaudithook(audit)
    fsync = os.fsync
    os.fsync = lambda descriptor: (call(), fsync(descriptor))[1]


if __name__ == "__main__":
    from megatron_ckpt_fix.cli import main

    folder, when, *words = sys.argv[1:]
    count, command = itertools.count(1), os.getpid()
    before_each(folder, lambda: next(count) == int(when) and os.kill(command, signal.SIGKILL))
    sys.exit(main(words))
