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

from .player import EnvError, Interrupted, Player, describe
from .processes import INTERRUPT


def main(line: socket.socket) -> None:
    """Each request is 0 with a socket for a new process, or the id of one to end."""
    if os.fork():  # Ray kills a worker's children outright, and this one must live to end its own
        os._exit(0)
    children: set[int] = set()
    try:
        while (request := socket.recv_fds(line, 4, 1))[0]:
            if pid := int.from_bytes(request[0]):
                answer = _end(pid) if pid in children else -signal.SIGKILL
                children.discard(pid)
            elif (answer := _start(line, request[1][0])) > 0:
                children.add(answer)
            line.sendall(answer.to_bytes(4, signed=True))
    except ConnectionError:
        pass  # the worker was killed in the middle of a request
    finally:
        for pid in children:
            _end(pid)


def _start(line: socket.socket, file: int) -> int:
    try:
        if not (pid := os.fork()):
            line.close()
            _serve(Connection(file))
        with suppress(OSError):
            os.setpgid(pid, pid)
        return pid
    except OSError as error:
        return -(error.errno or 1)
    finally:
        os.close(file)


def _end(pid: int) -> int:
    """Its id cannot have been reused, since nothing else waits for it."""
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve(line: Connection) -> NoReturn:
    player, running = None, False

    def interrupt(*_: object) -> None:
        if running:
            raise Interrupted

    try:
        # Whatever the environment starts must neither answer for it, nor hide its death.
        os.set_inheritable(line.fileno(), False)
        os.register_at_fork(after_in_child=line.close)
        np.random.seed()
        while True:
            method, arguments, setting = line.recv()
            try:
                if setting:  # an episode begins
                    signal.signal(INTERRUPT, interrupt)
                    player = None
                    player = _begin(*setting)
                running = method != "close"
                answer = player and player.call(method, *arguments), None
            except BaseException as error:
                answer = None, (describe(error), error.place if isinstance(error, EnvError) else None)
            running = False
            if method == "close":
                signal.alarm(0)  # one that was left set would go off in another episode
            line.send(answer)
    finally:
        os._exit(1)


def _begin(suite: bytes, path: list[str], folder: str, variables: dict[str, str]) -> Player:
    """As in the worker, whatever the last episode did."""
    sys.path[:] = [*path, *(each for each in sys.path if each not in path)]
    os.chdir(folder)
    os.environ.update(variables.items() - os.environ.items())
    return Player(pickle.loads(suite))


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
