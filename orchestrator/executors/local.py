"""The executor for one machine."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from itertools import count
from queue import PriorityQueue, SimpleQueue
from typing import Any

from kernelyard.backends.base.errors import SetupError
from kernelyard.backends.base.forks import renew_in_children
from kernelyard.backends.base.process import Scope
from kernelyard.orchestrator.executors import worker
from kernelyard.orchestrator.executors.base import Done, Peers, T, UnfitWorker

# Unlike multiprocessing, this neither forks a process that has threads, nor imports the user's script again.
_WORKER = f"import sys; sys.path[:] = sys.argv[2:]; from {worker.__name__} import serve; serve(int(sys.argv[1]))"
_ROUND, _QUEUED = 0, 1


class LocalExecutor:
    """A pool of threads. A round's work is in compiler processes, and a queued task's in a Python process."""

    peers: Peers | None = None

    def __init__(self, jobs: int) -> None:
        self._jobs = jobs
        self._pool = ThreadPoolExecutor(jobs, thread_name_prefix="kernelyard")
        self._scope = Scope()
        self._waiting: PriorityQueue[tuple[int, int, Future[Any], Callable[[], Any]]] = PriorityQueue()
        self._order = count()
        self._ended: SimpleQueue[tuple[int, Future[Any]]] = SimpleQueue()
        self._processes: dict[int, _WorkerProcess] = {}

    def workers(self) -> int:
        """The number of threads."""
        return self._jobs

    def run(self, tasks: Sequence[Callable[[], T]]) -> Iterator[Done[T]]:
        """Starts the tasks in order and yields each as it ends; raises what a task raises."""
        return self._results({self._submit(_ROUND, task): index for index, task in enumerate(tasks)})

    def _results(self, indices: dict[Future[T], int]) -> Iterator[Done[T]]:
        try:
            for future in as_completed(indices):
                yield Done(indices.pop(future), future.result(), None)
        except UnfitWorker as error:
            raise SetupError(f"this machine cannot build: {error}") from error
        finally:
            for future in indices:
                future.cancel()

    def queue(self, number: int, task: Callable[[], object]) -> None:
        """Adds a task that takes a thread for which no round has a use."""
        payload = pickle.dumps(task)
        future = self._submit(_QUEUED, lambda: self._perform(payload))
        future.add_done_callback(lambda _: self._ended.put((number, future)))

    def collect(self) -> list[Done[Any]]:
        """The queued tasks that have ended since the last call, once there is one; raises what a task raises."""
        ended = [self._ended.get(), *(self._ended.get() for _ in range(self._ended.qsize()))]
        return [worker.done_of(number, future.result()[0], future.result()[1], None) for number, future in ended]

    def close(self) -> None:
        """Kills the running commands and waits for their tasks to unwind."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._scope.close()
        self._pool.shutdown()
        while self._processes:
            self._processes.popitem()[1].close()

    def _submit(self, rank: int, task: Callable[[], T]) -> Future[T]:
        self._waiting.put((rank, next(self._order), future := Future[T](), task))
        self._pool.submit(self._take)
        return future

    def _take(self) -> None:
        *_, future, task = self._waiting.get()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._scope.call(task))
            except BaseException as error:
                future.set_exception(error)

    def _perform(self, payload: bytes) -> tuple[str, bytes | str]:
        """In this thread's process, which is started when it is first needed."""
        thread = threading.get_ident()
        try:
            if thread not in self._processes:
                self._processes[thread] = _WorkerProcess()
            return self._processes[thread].perform(payload, self._scope)
        except (EOFError, OSError) as error:
            if process := self._processes.pop(thread, None):
                process.close()
            return "lost", f"its process ended, or could not start ({error!r})"


class _WorkerProcess:
    """A Python process that has our modules. It ends with its pipe, and so with us."""

    def __init__(self) -> None:
        from multiprocessing.connection import Pipe  # few builds start a worker

        self._pipe, theirs = Pipe()
        renew_in_children(self)
        with theirs:
            # In a group of its own, Ctrl-C reaches only us. OpenBLAS would start a thread for each core.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def perform(self, payload: bytes, scope: Scope) -> tuple[str, bytes | str]:
        with scope.holding(self._child):
            self._pipe.send_bytes(payload)
            answer: tuple[str, bytes | str] = self._pipe.recv()
            return answer

    def renew_after_fork(self) -> None:
        self._pipe.close()

    def close(self) -> None:
        self._pipe.close()
        self._child.kill()
        self._child.wait()
