"""Running a job in a new process that may crash or hang, and hearing how far it got."""

import contextlib
import json
import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

DEFAULT_TIMEOUT = 60.0
Progress = Callable[[str], None]

_OUR_OWN_WORK = 300.0  # the timeout in seconds outside the library's code, as for imports
_TICK = 0.05
_OUTPUT_KEPT = 2000


class Child:
    """What a child process has sent through `channel`, and how it ended."""

    def __init__(self, timeout: float, progress: Progress | None) -> None:
        if not 0 < timeout < float("inf"):
            raise ValueError(f"the timeout must be a positive number of seconds, not {timeout}")
        self.facts: dict[str, Any] = {}  # the latest value sent under each name
        self.items: list[Any] = []  # every value of `item`
        self.hung = False
        self._status = 0
        self._timeout = timeout
        self._progress = progress
        self._unread = self._output = b""

    @property
    def output(self) -> str:
        """The end of what it printed."""
        return self._output.decode(errors="replace").strip()

    @property
    def phase(self) -> str:
        return self.facts.get("phase") or "between calls"

    @property
    def death(self) -> str | None:
        """How the process ended, or None if it finished normally."""
        if self.hung:
            return f"no answer in {self._limit():g} s"
        if self._status < 0:
            names = {each.value: each.name for each in signal.Signals}
            name = names.get(-self._status, f"signal {-self._status}")
            return f"killed by {name} ({signal.strsignal(-self._status)})"
        if self._status or not self.facts.get("finished"):
            return f"ended the process with status {self._status}"
        return None

    def run_module(self, module: str, job: Any, environment: Mapping[str, str] = {}) -> None:
        """Call `module.main()` in a new process with this interpreter and this `sys.path`."""
        start = f"import sys; sys.path[:] = sys.argv[1:-1]; from {module} import main; main()"
        command = [sys.executable, "-c", start, *map(str, sys.path)]
        self.run(command, lambda file: pickle.dump(job, file, 5), environment)
        if "phase" not in self.facts:
            raise ChildProcessError(f"{sys.executable} could not start mxshim:\n{self.output}")

    def run(
        self,
        command: Sequence[str],
        write_job: Callable[[IO[bytes]], None],
        environment: Mapping[str, str] = {},
    ) -> None:
        reading, writing = os.pipe()
        with open(reading, "rb") as events, open(writing, "wb"), tempfile.TemporaryFile() as job:
            write_job(job)
            job.seek(0)
            with subprocess.Popen(
                [*command, str(writing)],
                stdin=job,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[writing],
                env={**os.environ, **environment},
                start_new_session=True,
            ) as process:
                try:
                    self._listen(process, events)
                finally:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
        self._status = process.returncode

    def _listen(self, process: "subprocess.Popen[bytes]", events: IO[bytes]) -> None:
        assert process.stdout
        with selectors.DefaultSelector() as selector:
            selector.register(events, selectors.EVENT_READ)
            selector.register(process.stdout, selectors.EVENT_READ)
            heard = time.monotonic()
            while True:
                ended = process.poll() is not None
                ready = selector.select(0 if ended else _TICK)
                for key, _ in ready:
                    if not (data := os.read(key.fd, 2**16)):
                        selector.unregister(key.fd)
                    elif key.fileobj is events:
                        self._hear(data)
                        heard = time.monotonic()
                    else:
                        self._output = (self._output + data)[-_OUTPUT_KEPT:]
                if ended and all(key.fileobj is not events for key, _ in ready):
                    return
                if not ended and time.monotonic() - heard > self._limit():
                    self.hung = True
                    return
                if self._progress and "stage" in self.facts:
                    self._progress(self.facts["stage"])

    def _hear(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            with contextlib.suppress(ValueError, TypeError):  # a library may write to this pipe
                self.facts.update(json.loads(line))
            if "item" in self.facts:
                self.items.append(self.facts.pop("item"))

    def _limit(self) -> float:
        return self._timeout if self.facts.get("phase") else max(self._timeout, _OUR_OWN_WORK)
