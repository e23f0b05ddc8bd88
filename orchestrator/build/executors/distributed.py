"""The executor for a Ray cluster."""

import logging
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from kernelyard.backends.errors import SetupError
from kernelyard.orchestrator.build.executors.base import Done, Lost, T
from kernelyard.orchestrator.build.executors.link import Event, Link

log = logging.getLogger(__name__)

# How long no task may be running before that is worth a warning; a worker starts in a second or two.
_PATIENCE_SECONDS = 10
# How often to look for nodes that have come or gone.
_SURVEY_SECONDS = 1


class RayExecutor:
    """Feeds tasks to the nodes that are fit for them."""

    name = "ray"

    def __init__(self, link: Link) -> None:
        self._link = link
        self._unfit: dict[str, str] = {}
        self._warned_of_waiting = False

    def run(self, tasks: Sequence[Callable[[], T]]) -> Iterator[Done[T]]:
        """Starts the tasks in order and yields each as it ends; raises what a task raises."""
        waiting = deque(range(len(tasks)))
        submitted: set[int] = set()
        running: set[int] = set()
        last_event, next_survey = time.monotonic(), 0.0
        try:
            while waiting or submitted:
                if time.monotonic() >= next_survey:
                    window, next_survey = self._window(), time.monotonic() + _SURVEY_SECONDS
                while waiting and len(submitted) < window:
                    index = waiting.popleft()
                    submitted.add(index)
                    self._link.submit(index, pickle.dumps(tasks[index]), list(self._unfit))

                event = self._link.wait(_SURVEY_SECONDS)
                if event is None:
                    if not running and time.monotonic() - last_event > _PATIENCE_SECONDS:
                        self._warn_of_waiting()
                    continue
                if event.kind == "started":
                    running.add(event.index)
                    continue
                running.discard(event.index)
                submitted.remove(event.index)
                if event.kind == "unfit":
                    self._shun(event)
                    waiting.appendleft(event.index)
                    next_survey = 0.0
                else:
                    yield _done(event)
                last_event = time.monotonic()
        finally:
            if submitted:
                self._link.cancel()

    def close(self) -> None:
        """Ends the running tasks, and the cluster if it is private."""
        self._link.close()

    def _window(self) -> int:
        """How many tasks Ray may hold: enough to keep fit nodes busy, and few enough to keep their order."""
        cpus = sum(node.cpus for node in self._link.nodes() if node.id not in self._unfit)
        if self._unfit and not cpus:
            raise SetupError("no Ray node is fit to build:\n  " + "\n  ".join(self._unfit.values()))
        # With no CPU at all, a queued task is what makes an autoscaler add some.
        return 2 * max(cpus, 1)

    def _shun(self, event: Event) -> None:
        if event.node and event.node not in self._unfit:
            hostname = next((node.hostname for node in self._link.nodes() if node.id == event.node), "gone")
            self._unfit[event.node] = f"node {event.node} ({hostname}): {event.body!s}"
            log.warning("not using Ray %s", self._unfit[event.node])

    def _warn_of_waiting(self) -> None:
        if not self._warned_of_waiting:
            self._warned_of_waiting = True
            log.warning("waiting for a free CPU on the Ray cluster; --executor local builds on this machine")


def _done(event: Event) -> Done[T]:
    if isinstance(event.body, str):
        return Done(event.index, Lost(event.body), event.node)
    value = pickle.loads(event.body)
    if event.kind == "raised":
        raise value
    return Done(event.index, value, event.node)
