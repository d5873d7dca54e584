import json
import pathlib
import re
import subprocess
import sys

import pytest

SAMPLE = pathlib.Path(__file__).with_name("user_code.py")
REJECTED = {
    n for n, line in enumerate(SAMPLE.read_text().splitlines(), 1) if "# rejected" in line
}


def check(folder, *command):
    # Away from the project's configuration, as a user's code is.
    copy = folder / SAMPLE.name
    copy.write_text(SAMPLE.read_text())
    done = subprocess.run(
        [sys.executable, "-m", *command, copy.name],
        capture_output=True,
        text=True,
        cwd=folder,
    )
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


@pytest.mark.exhaustive  # It reads all of JAX first.
def test_mypy(tmp_path):
    output = check(tmp_path, "mypy", "--strict")
    assert (
        set(map(int, re.findall(r"^user_code.py:(\d+): error", output, re.M))) == REJECTED
    ), output


def test_pyright(tmp_path):
    output = check(tmp_path, "pyright", "--outputjson", "--pythonpath", sys.executable)
    found = json.loads(output[output.index("{") :])["generalDiagnostics"]
    lines = {
        each["range"]["start"]["line"] + 1 for each in found if each["severity"] == "error"
    }
    assert lines == REJECTED, output
