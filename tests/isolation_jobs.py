"""Jobs for test_isolation.py, in a module that their processes import quickly."""

import ctypes
import fcntl
import os
import signal
import subprocess
import sys
import time

from cct_jax._support.isolation import take_turn


def note(path, text):
    with path.open("a") as file:
        file.write(text + "\n")


def logged(path, name, waits_for=None):
    note(path, f"prepare {name}")
    while waits_for and f"prepared {waits_for}" not in path.read_text():
        time.sleep(0.01)
    note(path, f"prepared {name}")
    take_turn()
    take_turn()
    note(path, f"start {name}")
    time.sleep(0.1)  # room for another job to cut in
    note(path, f"end {name}")
    return name


def in_turn(job):
    take_turn()
    return job()


def fail():
    raise KeyError("lost")


def crash():
    print("last words", flush=True)
    os.system("sleep 600 &")  # inherits whatever it may
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    ctypes.PyDLL(None).sleep(600)  # holds the GIL


def unpicklable():
    return lambda: None


def hang_with_a_program(path):
    """The lock on `path` is free again only once this process and its program have ended."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], stdout=file)
        note(path, "locked")
        hang()
