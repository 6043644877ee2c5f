"""The other end of `processes.py`: a program that forks a process for each slot, and ends them all."""

import os
import pickle
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

import numpy as np

from .guard import EnvError, GuardedEnv, Interrupted, describe
from .processes import INTERRUPT


def main(pipe: socket.socket) -> None:
    """Each request is 0 with a socket for a new process, or the id of one to end."""
    if os.fork():  # Ray kills a worker's children outright, and this one must live to end its own
        os._exit(0)
    children: set[int] = set()
    try:
        while True:
            request, files, _, _ = socket.recv_fds(pipe, 4, 1)
            if not request:
                break
            pid = int.from_bytes(request)
            if pid:
                answer = _end(pid) if pid in children else -signal.SIGKILL
                children.discard(pid)
            else:
                answer = _start(pipe, files[0])
                if answer > 0:  # a negative one is an errno
                    children.add(answer)
            pipe.sendall(answer.to_bytes(4, signed=True))
    except ConnectionError:
        pass  # the worker was killed in the middle of a request
    finally:
        for pid in children:
            _end(pid)


def _start(pipe: socket.socket, file: int) -> int:
    try:
        pid = os.fork()
        if not pid:
            pipe.close()
            _serve(Connection(file))
        with suppress(OSError):
            os.setpgid(pid, pid)
        return pid
    except OSError as error:
        return -(error.errno or 1)
    finally:
        os.close(file)


def _end(pid: int) -> int:
    """Kill a child and return its exit code. Its id cannot have been reused: only this waits for it."""
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve(pipe: Connection) -> NoReturn:
    env = None
    running = False

    def interrupt(*_: object) -> None:
        if running:
            raise Interrupted

    try:
        # Whatever the environment starts must neither answer for it, nor hide its death.
        os.set_inheritable(pipe.fileno(), False)
        os.register_at_fork(after_in_child=pipe.close)
        np.random.seed()
        while True:
            method, arguments, setting = pipe.recv()
            try:
                if setting:  # an episode begins
                    signal.signal(INTERRUPT, interrupt)
                    env = None
                    env = _begin(*setting)
                running = method != "close"
                result = env.call(method, *arguments) if env else None
                answer = result, None
            except BaseException as error:
                answer = None, (describe(error), error.place if isinstance(error, EnvError) else None)
            running = False
            if method == "close":
                signal.alarm(0)  # one that was left set would go off in another episode
            pipe.send(answer)
    finally:
        os._exit(1)


def _begin(suite: bytes, path: list[str], folder: str, variables: dict[str, str]) -> GuardedEnv:
    """Take on the worker's import path, folder and variables, whatever the last episode did to them."""
    sys.path[:] = [*path, *(each for each in sys.path if each not in path)]
    os.chdir(folder)
    os.environ.update(variables.items() - os.environ.items())
    return GuardedEnv(pickle.loads(suite))


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
