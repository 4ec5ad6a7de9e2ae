"""A child process for work that may take much memory, crash or never end.

The server itself then stays small, and outlives whatever it is sent.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

Result = TypeVar("Result")

# These make glibc give freed memory back. What it kept from one call would count against the next.
MALLOC_THRESHOLD_BYTES = "4000000"
MALLOC_SETTINGS = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "65536",
    "MALLOC_TRIM_THRESHOLD_": MALLOC_THRESHOLD_BYTES,
    "MALLOC_MMAP_THRESHOLD_": MALLOC_THRESHOLD_BYTES,
}
THREAD_STACK_BYTES = 2**20  # A stack counts against the limit too, even after its thread.
STDOUT_DESCRIPTOR = 1
STDERR_DESCRIPTOR = 2


class OverwhelmedError(Exception):
    """A call took more memory or time than its `Helper` allows, or crashed it."""


class Helper:
    """Calls functions in a child process, one at a time.

    The process starts at the first call, and again at the next call after it has died.

    Args:
        seconds: The longest that a call may take. By default there is no limit.
        megabytes: What a call may add to the process's memory, or 0 for no limit. Only Linux
            enforces it.
    """

    def __init__(self, seconds: float | None = None, megabytes: int = 0) -> None:
        self.seconds = seconds or threading.TIMEOUT_MAX
        self.megabytes = megabytes
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def __call__(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Returns what `function` returns in the child process, or raises what it raises there.

        Raises:
            OverwhelmedError: The call ran out of memory or time, or the process died.
        """
        with self._lock:
            if not self._process or self._process.poll() is not None:
                self._process = self._start()
            result = self._exchange(self._process, function, arguments)
        if isinstance(result, MemoryError):
            raise OverwhelmedError
        if isinstance(result, Exception):
            raise result
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Kills the child process, if there is one, and waits for it to end."""
        process = self._process
        if process:
            with contextlib.suppress(OSError), process:  # Its pipe may be broken.
                process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        """Starts a child process that runs this module."""
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        if self.megabytes:
            environment |= MALLOC_SETTINGS
        # Not `multiprocessing`, which would run the script of a user of `Run.serve` again.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(self.megabytes)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the server, which has requests to finish.
        )

    def _exchange(
        self,
        process: subprocess.Popen[bytes],
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
    ) -> Any:
        """Sends one call and returns its result or exception. It kills a process that is late."""
        assert process.stdin
        assert process.stdout
        deadline = threading.Timer(self.seconds, process.kill)
        deadline.start()
        try:
            for message in (function, arguments):
                pickle.dump(message, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.stop()
            raise OverwhelmedError from None
        finally:
            deadline.cancel()


def _serve_calls(megabytes: int) -> None:
    """Runs the child's loop, which reads calls from stdin and writes their outcomes to stdout."""
    replies = os.fdopen(os.dup(STDOUT_DESCRIPTOR), "wb")
    os.dup2(STDERR_DESCRIPTOR, STDOUT_DESCRIPTOR)  # Nothing that is printed gets among the replies.
    needs_limit = megabytes != 0 and sys.platform == "linux"
    with contextlib.suppress(EOFError, BrokenPipeError):  # The server has ended.
        while True:
            function = pickle.load(sys.stdin.buffer)
            if needs_limit:
                _limit_memory(megabytes)  # Only here, since the function's imports do not count.
                needs_limit = False
            pickle.dump(_call_with_next_arguments(function), replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()


def _call_with_next_arguments(function: Callable[..., Any]) -> Any:
    """Reads arguments from stdin, and returns the function's result or the exception it raises."""
    arguments = pickle.load(sys.stdin.buffer)
    try:
        return function(*arguments)
    except Exception as error:  # The caller gets it.
        return error.with_traceback(None)


def _limit_memory(megabytes: int) -> None:
    """Lets this process take no more than `megabytes` beyond what it has."""
    import resource  # Windows has none.

    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    limit = data_pages * resource.getpagesize() + megabytes * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    threading.stack_size(THREAD_STACK_BYTES)


if __name__ == "__main__":
    _serve_calls(int(sys.argv[1]))
