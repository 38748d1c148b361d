"""Whether this process is a fork. It loads with structmat, so it also sees forks made before any backend loads."""

import os

#: OpenMP's threads do not survive a fork, and a child that waited for them would hang.
forked = False


def _note_fork() -> None:
    global forked
    forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
