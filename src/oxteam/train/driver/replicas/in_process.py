"""A team whose one worker lives in the driver's own process, for models too small to repay starting any other.

The trainer is the usual one, and works on its own copy of the model and the data. Only its messages take a short cut.
"""

import platform
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.executors.pool import Arrived, Executor, ExecutorPool
from oxteam.team.executors.runtime import Failed, Notice
from oxteam.team.handle import TeamHandle
from oxteam.team.local import LocalCluster
from oxteam.team.team import Team
from oxteam.team.transfer.fetch import Manifest
from oxteam.train.core.batches import generators_kept
from oxteam.train.worker.main import Trainer


def in_process_team() -> Team:
    return Team(TeamHandle(InProcessCluster(), None, ExitStack()))


class InProcessCluster(LocalCluster):
    """It has no scheduler, and opens no port."""

    def __init__(self) -> None:
        self.fixed_size, self.threads, self.device = True, torch.get_num_threads(), "cpu"
        self._lease = None
        self._worker = WorkerInfo("worker-1", platform.node(), "cpu", self.threads, None, 0, self.threads, 0, *[""] * 4)

    def workers(self) -> list[WorkerInfo]:
        return [self._worker]


class InProcessPool(ExecutorPool):
    """The trainer handles its messages while the driver waits for one."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self.executors, self.is_local, self.services = {}, True, {}
        self._notify, self._told = notify, set()
        self._context: Any = _Context(self.services)
        self._trainer: Trainer | None = None
        self._to_trainer: deque[Any] = deque()

    def start(self, workers: Iterable[WorkerInfo]) -> None:
        if not self.executors:
            (worker,), started = workers, Future[tuple[int, str]]()
            started.set_result((0, ""))
            link: Any = SimpleNamespace(send=self._to_trainer.append)
            self.executors[worker.name] = Executor(worker, started, (link,))
            self._context.send(Arrived())

    def receive(self) -> tuple[Executor, Any] | None:
        if not (answers := self._context.to_driver):
            with self._apart_from_the_caller():
                while not answers:
                    self._handle(self._to_trainer.popleft())
        if isinstance(message := answers.popleft(), Notice):
            self.tell_once(message.text)
            return None
        return next(iter(self.executors.values())), message

    def stop(self, executor: Executor, failures: int = 1) -> None:
        self.close()

    def reset_backoff(self, executor: Executor) -> None:
        pass

    def close(self) -> None:
        self.executors.clear()
        self._trainer = None

    def _handle(self, message: Any) -> None:
        try:
            if self._trainer is None:
                self._trainer = Trainer(self._context, message)
            else:
                self._context.intercept(None, message)
                self._trainer.handle(message)
        except (Exception, SystemExit) as error:
            self._context.send(Failed.of(error))

    @contextmanager
    def _apart_from_the_caller(self) -> Iterator[None]:
        """As in another process: the caller's generators and modes are neither used nor changed."""
        with generators_kept(), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            shown, warnings.showwarning = warnings.showwarning, self._context.warn
            try:
                yield
            finally:
                warnings.showwarning = shown


class _Context:
    """What a trainer uses of an `ExecutorContext`."""

    network = fetcher = None

    def __init__(self, services: Mapping[str, Callable[..., Any]]) -> None:
        self._services = services
        self.to_driver: deque[Any] = deque()
        self.intercept: Callable[[Any, Any], bool] = lambda link, message: False

    def send(self, message: object) -> None:
        self.to_driver.append(message)

    def warn(self, message: object, *where: Any, **more: Any) -> None:
        self.send(Notice(str(message)))

    def ask(self, service: str, *arguments: Any) -> Future[Any]:
        answer: Future[Any] = Future()
        answer.set_result(self._services[service](*arguments))
        return answer

    def unwrap(self, manifest: Manifest) -> Any:
        return manifest[0]
