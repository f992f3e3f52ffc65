"""Build alarm.c, hand it a Python callback, and watch C let go of it."""

import subprocess
import tempfile
from pathlib import Path

import mxshim
from mxshim import packed

with tempfile.TemporaryDirectory() as folder:
    source, path = Path(__file__).with_name("alarm.c"), Path(folder, "libalarm.so")
    command = ["cc", "-shared", "-fPIC", "-I", mxshim.get_include(), source, "-o", path]
    subprocess.run(command, check=True)
    functions = packed.load(path)

with functions["make_alarm"](10.0, lambda total: f"over the limit, at {total}") as alarm:
    for amount in (4.0, 4.0, 4.0):
        print(functions["add"](alarm, amount))
    print(alarm, mxshim.live_objects())
print(alarm, mxshim.live_objects())
