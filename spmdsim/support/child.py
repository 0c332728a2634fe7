"""Call a function in a child process, where a crash or a hang cannot take ours with it.

A child is kept for the next call, since its imports take longer than most calls.
"""

import atexit
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from queue import SimpleQueue
from typing import IO, Any, TypeVar

from spmdsim.support.errors import SpmdsimError

_START = f"from {__name__} import serve; serve()"
_FATAL_LINE = re.compile(r"^F\d{4} \S+\s+\d+ (.*)", re.MULTILINE)

Result = TypeVar("Result")

_Message = tuple[bytes, list[pickle.PickleBuffer]]
"""A pickle, and apart from it the data of its arrays, which thus cross the pipe without a spare copy."""


class ChildFailure(Exception):
    """A child gave no answer. The caller knows what it was doing, and so words the error for the user."""

    def __init__(self, ending: str, output: str, timed_out: bool) -> None:
        super().__init__(ending)
        self.ending = ending
        """As in `crashed (Aborted)`, or `gave no answer in 60 s`."""
        self.output = output
        """What it printed during the call."""
        self.timed_out = timed_out

    @property
    def last_line(self) -> str:
        return "".join(self.output.strip().splitlines()[-1:])

    @property
    def reason(self) -> str:
        """The check that failed in XLA, which a stack trace follows, or else the last line."""
        return [self.last_line, *_FATAL_LINE.findall(self.output)][-1].strip()[:500]


class Child:
    """A Python process with extra environment variables. It starts on the first call, and after a failure."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self._lock = threading.Lock()
        self._process: _Process | None = None

    def start(self, *modules: str) -> None:
        """Start it ahead of the first call, without waiting, so that it imports these while we work."""
        with self._lock:
            self._running(modules)

    def call(self, function: Callable[..., Result], *args: Any, seconds: float | None = None) -> Result:
        """`function(*args)`. All three must pickle.

        A `SpmdsimError` of the function's is raised here. Any other ending raises `ChildFailure`.
        """
        request = _packed((function, args))
        with self._lock:
            return self._running().ask(request, seconds)

    def begin(self, function: Callable[..., Any], *args: Any) -> None:
        """Like `call`, for small arguments, but without waiting. Any call before `finish` abandons it."""
        request = _packed((function, args))
        with self._lock:
            self._running().begin(request)

    def finish(self, seconds: float | None = None) -> Any:
        """The result of the call that was begun, or None if there is none. It raises as `call` does."""
        with self._lock:
            return self._process.ask(None, seconds) if self._process and self._process.has_begun() else None

    def stop(self) -> None:
        with self._lock:
            self._stop()

    def _running(self, modules: Sequence[str] = ()) -> "_Process":
        if self._process is None or not self._process.is_usable():
            self._stop()
            self._process = _Process(self._environment, modules)
        return self._process

    def _stop(self) -> None:
        if self._process:
            self._process.stop()
        self._process = None


call_in_child = Child().call
"""`Child.call`, for work that needs no environment of its own."""


class _Process:
    def __init__(self, environment: Mapping[str, str], modules: Sequence[str]) -> None:
        self._parent = os.getpid()
        self._owes_answer = False
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._popen = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, *modules],  # -P keeps the user's folder off the path
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        atexit.register(self.stop)

    def is_usable(self) -> bool:
        """A fork of ours must not share its parent's pipes."""
        return self._parent == os.getpid() and self._popen.poll() is None and not self._owes_answer

    def has_begun(self) -> bool:
        return self._parent == os.getpid() and self._owes_answer

    def begin(self, request: _Message) -> None:
        assert self._popen.stdin
        self._owes_answer = True
        with suppress(OSError):  # it has crashed, which shows when the answer is asked for
            _send(request, self._popen.stdin)

    def ask(self, request: _Message | None, seconds: float | None) -> Any:
        """With no request, the answer is to the one that was begun."""
        popen, expired = self._popen, threading.Event()
        assert popen.stdin and popen.stdout

        def expire() -> None:
            expired.set()
            popen.kill()

        printed_before = os.fstat(self._output.fileno()).st_size
        timer = threading.Timer(threading.TIMEOUT_MAX if seconds is None else seconds, expire)
        timer.start()
        try:
            if request:
                _send(request, popen.stdin)
            result, error = _unpacked(pickle.load(popen.stdout))
        except (EOFError, OSError, pickle.UnpicklingError):
            status = popen.wait()
            ending = f"gave no answer in {seconds:g} s" if expired.is_set() else f"crashed ({_cause(status)})"
            self._output.seek(printed_before)
            output = self._output.read().decode(errors="replace")
            raise ChildFailure(ending, output, expired.is_set()) from None
        except BaseException:
            popen.kill()  # or the answer to this call would reach the next one
            popen.wait()
            raise
        finally:
            timer.cancel()
            self._owes_answer = False
        if error:
            raise error
        return result

    def stop(self) -> None:
        atexit.unregister(self.stop)
        if self._parent == os.getpid():
            self._popen.kill()
            with suppress(OSError), self._output, self._popen:
                pass


def serve() -> None:
    """The child's main loop. An unexpected exception ends it, and is reported as a crash."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the function prints must stay out of the replies
    requests: SimpleQueue[_Message] = SimpleQueue()
    threading.Thread(target=_listen, args=(os.fdopen(os.dup(0), "rb"), requests), daemon=True).start()
    for module in sys.argv[1:]:
        import_module(module)
    while True:
        _send(_reply_to(requests.get()), replies)


def _reply_to(request: _Message) -> _Message:
    function, args = _unpacked(request)
    try:
        return _packed((function(*args), None))
    except SpmdsimError as error:
        return _packed((None, error))


def _packed(value: Any) -> _Message:
    buffers: list[pickle.PickleBuffer] = []
    return pickle.dumps(value, protocol=5, buffer_callback=buffers.append), buffers


def _unpacked(message: _Message) -> Any:
    return pickle.loads(message[0], buffers=message[1])


def _send(message: _Message, stream: IO[bytes]) -> None:
    pickle.dump(message, stream, protocol=5)
    stream.flush()


def _listen(stream: IO[bytes], requests: "SimpleQueue[_Message]") -> None:
    """Ends the child as soon as the parent is gone, even in the middle of an endless loop."""
    try:
        while True:
            requests.put(pickle.load(stream))
    except MemoryError:
        os.write(2, b"out of memory\n")
    finally:
        os._exit(1)


def _cause(status: int) -> str:
    return signal.strsignal(-status) or f"signal {-status}" if status < 0 else f"exit status {status}"
