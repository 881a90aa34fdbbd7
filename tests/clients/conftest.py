"""A real server on a free port, for tests through other people's clients."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GENERATE = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve() / "release/generate"


@contextlib.contextmanager
def serving(*flags):
    with subprocess.Popen([GENERATE, "serve", "--port", "0", *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(line for line in server.stderr if line.startswith("serving")).split()[-1]
        finally:
            server.kill()


@pytest.fixture(scope="session")
def url():
    with serving() as address:
        yield address


@pytest.fixture
def locked_url():
    with serving("--api-key", "sesame") as address:
        yield address


@pytest.fixture
def shell():
    """Runs a command line with `generate` on the path, and returns what it prints."""
    environment = os.environ | {"PATH": f"{GENERATE.parent}{os.pathsep}{os.environ['PATH']}"}
    return lambda line: subprocess.check_output(line, shell=True, env=environment, text=True)
