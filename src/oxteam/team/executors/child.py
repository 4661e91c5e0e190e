"""A child process of an executor. It sees the driver's modules and files as the executor does, by asking through it."""

import multiprocessing
import os
import tempfile
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from oxteam.team.executors.runtime import ExecutorContext, Notice, OtherMachine, SameMachine, follow_driver


@dataclass(frozen=True)
class _Ask:
    service: str
    arguments: tuple[Any, ...]


class ChildFailed(Exception):
    pass


class ChildProcess:
    """The executor's end, for one thread. `main` is called with a `ParentLink` and the `arguments`.

    The process is spawned, not forked: it must share no open file with the executor, or both would move its offset.
    """

    def __init__(self, context: ExecutorContext, main: Callable[..., None], *arguments: Any) -> None:
        self._context, spawn = context, multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        setup = theirs, context.greeting, context.scratch
        self._process = spawn.Process(target=_run, args=(setup, main, arguments), daemon=True)
        with theirs:
            self._process.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def call(self, request: object) -> Any:
        try:
            self._pipe.send(request)
            while isinstance(message := self._pipe.recv(), _Ask | Notice):
                if isinstance(message, Notice):
                    self._context.send(message)
                else:
                    answer = self._context.ask(message.service, *message.arguments)
                    self._pipe.send((None, error) if (error := answer.exception()) else (answer.result(), None))
        except (EOFError, OSError) as error:
            raise ChildFailed("the process ended") from error
        if isinstance(message, ChildFailed):
            raise message
        return message


class ParentLink:
    """The child's end."""

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._lock = threading.RLock()  # the user's code may ask from threads of its own

    def serve(self, answer: Callable[[Any], Any]) -> NoReturn:
        while True:
            with self._lock:
                request = self._pipe.recv()
            try:
                self.send(answer(request))
            except Exception as error:
                self.send(ChildFailed(str(error).rstrip(".")))

    def send(self, message: object) -> None:
        with self._lock:
            self._pipe.send(message)

    def ask(self, service: str, *arguments: Any) -> Future[Any]:
        with self._lock:
            self._pipe.send(_Ask(service, arguments))
            value, error = self._pipe.recv()
        if error:
            raise error
        answer: Future[Any] = Future()
        answer.set_result(value)
        return answer


def _run(setup: tuple[Any, SameMachine | OtherMachine, str], main: Callable[..., None], arguments: Any) -> None:
    pipe, greeting, tempfile.tempdir = setup  # it is killed, and so cannot remove its own temporary files
    threading.Thread(target=_end_with_parent, daemon=True).start()
    link = ParentLink(pipe)
    warnings.showwarning = lambda message, *_, **__: link.send(Notice(str(message)))
    follow_driver(greeting, link.ask)
    try:
        main(link, *arguments)
    except (EOFError, OSError):
        os._exit(0)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)
