"""Timing statements, here or in another interpreter. Run as a script, it is that other one."""

import json
import subprocess
import sys
import timeit

ROUNDS, ROUNDS_IF_SLOW = 15, 7
SECONDS_PER_ROUND = 0.02


class Bench:
    """A namespace that statements run in. Its `finish()`, if any, waits for queued work."""

    def __init__(self, setup="", **names):
        self.names = {"finish": lambda: None, **names}
        self.run(setup)

    def run(self, code):
        exec(code, self.names)

    def seconds(self, statement, times):
        """Time `times` repeats. A statement that mentions `times` does the repeating itself."""
        self.names["times"] = times
        timer = timeit.Timer(statement, globals=self.names)
        start = timeit.default_timer()
        timer.timeit(1 if "times" in statement else times)
        self.names["finish"]()
        return timeit.default_timer() - start


class RemoteBench:
    """A Bench in another interpreter, which sleeps while this one is being timed."""

    def __init__(self, python, setup):
        self.process = subprocess.Popen(
            [python, "-I", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.run(setup)

    def run(self, code):
        return self._ask("run", code)

    def seconds(self, statement, times):
        return self._ask("seconds", statement, times)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.communicate()

    def _ask(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def race(entries):
    """Give each (bench, statement) its best seconds per call, over interleaved rounds."""
    repeats = []
    for bench, statement in entries:
        bench.seconds(statement, 1)
        times = 1
        while bench.seconds(statement, times) < SECONDS_PER_ROUND:
            times *= 2
        repeats.append(times)
    rounds = []
    while len(rounds) < (ROUNDS_IF_SLOW if rounds and sum(rounds[0]) > 0.2 else ROUNDS):
        pairs = zip(entries, repeats, strict=True)
        rounds.append([bench.seconds(code, n) / n for (bench, code), n in pairs])
    return [min(column) for column in zip(*rounds, strict=True)]


if __name__ == "__main__":
    served = Bench()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(served, method)(*arguments)), flush=True)
