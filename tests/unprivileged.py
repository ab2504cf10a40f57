"""Permissions mean nothing to root, so their tests become an ordinary user for a while."""

import contextlib
import os

USER, OTHER = 65534, 65533


@contextlib.contextmanager
def as_a_user():
    """Only for a process that the test has started."""
    if os.geteuid():
        yield
        return
    os.setgroups([])
    os.setresgid(USER, USER, 0)
    os.setresuid(USER, USER, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
