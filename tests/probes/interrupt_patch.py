"""Runs `patch TREE`, and strikes at its Nth file operation. Exits 77 if there are fewer."""

import errno
import os
import signal
import sys

from megatron_ckpt_fix.cli import main

tree, how, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
command_pid = os.getpid()
struck, strike = os.pipe()
os.set_blocking(struck, False)


def audit(event, arguments):
    global count
    writes = event == "open" and arguments[2] & os.O_WRONLY
    changes = event in ("os.rename", "os.remove", "os.mkdir")
    if not (writes or changes) or not str(arguments[0]).startswith(tree):
        return
    count -= 1
    if count == 0:
        os.write(strike, b"x")
        if how == "full-disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        os.kill(command_pid, signal.SIGKILL)
        if how == "power-cut":
            os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(audit)
status = main(["patch", tree, *sys.argv[4:]])
try:
    os.read(struck, 1)
except BlockingIOError:
    status = 77
sys.exit(status)
