"""A process of its own, for work that may take much memory, crash or never end.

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

# glibc's settings. Memory that it kept from one call would count against the next.
GIVE_BACK = {"MALLOC_MMAP_MAX_": "65536", "MALLOC_TRIM_THRESHOLD_": "4000000"}
GIVE_BACK["MALLOC_MMAP_THRESHOLD_"] = GIVE_BACK["MALLOC_TRIM_THRESHOLD_"]


class OverwhelmedError(Exception):
    """The work took more memory or time than its helper has, or crashed it."""


class Helper:
    """It does one call at a time. It starts at the first, and again after it has died.

    Args:
        seconds: The longest that a call may take.
        megabytes: What a call may add to the process's memory. Only Linux enforces it.
    """

    def __init__(self, seconds: float | None = None, megabytes: int = 0) -> None:
        self.seconds, self.megabytes = seconds or threading.TIMEOUT_MAX, megabytes
        self._process: subprocess.Popen[bytes] | None = None
        self._turn = threading.Lock()

    def __call__(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Gives what `function` does there, and raises what it raises."""
        with self._turn:
            if not self._process or self._process.poll() is not None:
                self._process = self._started()
            process = self._process
            assert process.stdin
            assert process.stdout
            (deadline := threading.Timer(self.seconds, process.kill)).start()
            try:
                for message in (function, arguments):
                    pickle.dump(message, process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
                result = pickle.load(process.stdout)
            except (OSError, EOFError, pickle.UnpicklingError):
                self.stop()
                raise OverwhelmedError from None
            finally:
                deadline.cancel()
        if isinstance(result, Exception):
            raise OverwhelmedError if isinstance(result, MemoryError) else result
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        if process := self._process:
            with contextlib.suppress(OSError), process:  # Its pipe may be broken.
                process.kill()

    def _started(self) -> subprocess.Popen[bytes]:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        # Not `multiprocessing`, which would run the script of a user of `Run.serve` again.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(self.megabytes)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment | GIVE_BACK if self.megabytes else environment,
            start_new_session=True,  # Ctrl-C is for the server, which has requests to finish.
        )


def _take_calls(megabytes: int) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # So that nothing that is printed gets among them.
    with contextlib.suppress(EOFError, BrokenPipeError):  # The server has ended.
        while True:
            function = pickle.load(sys.stdin.buffer)
            if megabytes and sys.platform == "linux":
                _limit_memory(megabytes)  # Only now, since the function's imports do not count.
                megabytes = 0
            pickle.dump(_outcome(function), replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()


def _outcome(function: Callable[..., Any]) -> Any:
    arguments = pickle.load(sys.stdin.buffer)
    try:
        return function(*arguments)
    except Exception as error:  # The caller gets it.
        return error.with_traceback(None)


def _limit_memory(megabytes: int) -> None:
    import resource  # Windows has none.

    taken = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (taken + megabytes * 2**20,) * 2)


if __name__ == "__main__":
    _take_calls(int(sys.argv[1]))
