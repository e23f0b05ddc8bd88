"""What a worker process does with a pickled task. It imports no other package."""

import os
import pickle
import threading
import traceback
from queue import SimpleQueue
from typing import Any

from kernelyard.orchestrator.executors.base import Done, Lost, UnfitWorker


def perform(payload: bytes) -> tuple[str, bytes | str]:
    """Calls a pickled task: "returned" or "raised" with a pickle, or "unfit" with the reason."""
    try:
        return "returned", pickle.dumps(pickle.loads(payload)())
    except ImportError as error:
        return "unfit", f"it lacks a package ({error}); install that there"
    except UnfitWorker as error:
        return "unfit", str(error)
    except Exception as error:
        return "raised", _pickled(error)


def done_of(index: int, kind: str, body: bytes | str, host: str | None) -> Done[Any]:
    """What `perform` gave, back on the driver. A reason stands for a loss."""
    if isinstance(body, str):
        return Done(index, Lost(body), host)
    value = pickle.loads(body)
    if kind == "raised":
        raise value
    return Done(index, value, host)


def _pickled(error: Exception) -> bytes:
    """An exception with its traceback as a note, or only the traceback if pickle cannot rebuild it."""
    trace = "On a worker: " + "".join(traceback.format_exception(error))
    error.add_note(trace)
    try:
        pickled = pickle.dumps(error)
        pickle.loads(pickled)
    except Exception:
        return pickle.dumps(RuntimeError(trace))
    return pickled


def serve(descriptor: int) -> None:
    """Performs what comes down a pipe. The process ends as soon as that closes, even in the middle of a task."""
    from multiprocessing.connection import Connection  # the driver imports this module, and seldom starts a worker

    pipe, payloads = Connection(descriptor), SimpleQueue[bytes]()

    def work() -> None:
        try:
            while True:
                pipe.send(perform(payloads.get()))
        finally:
            os._exit(1)

    threading.Thread(target=work, daemon=True).start()
    try:
        while True:
            payloads.put(pipe.recv_bytes())
    finally:
        os._exit(0)
