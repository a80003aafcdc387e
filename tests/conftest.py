import os
import subprocess
from pathlib import Path

import jax
import pytest

from mrfpn_jax.errors import UserError
from mrfpn_jax.weights.hub import LONGEST_WAIT_SECONDS, download
from tests.buckets import emulated_bucket
from tests.helpers import ROOT
from tests.tiny import shrink_backbones

# These files take minutes. Started last, one would leave the other process idle.
SLOW = (
    "train",
    "notebook",
    "hosts",
    "preemption",
    "parity",
    "combinations",
    "two_stage",
    "detectors",
    "sharding",
    "weights",
    "own_",
)


def pytest_configure(config):
    """Gives each process cores of its own: XLA's threads spin while they wait for each other."""
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        cores, worker = sorted(os.sched_getaffinity(0)), config.workerinput
        own = cores[int(worker["workerid"].removeprefix("gw")) :: worker["workercount"]]
        os.sched_setaffinity(0, own or cores)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not any(word in item.path.name for word in SLOW))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache, except for downloaded weights."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(usual / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def small_backbones():
    with pytest.MonkeyPatch.context() as patch:
        shrink_backbones(patch)
        yield


@pytest.fixture(scope="module")
def quick_compiles():
    """For files that take few steps, and test logic. The parity tests keep the real compiler."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # for the processes that they start
        jax.config.update("jax_disable_most_optimizations", True)
        yield
        jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("MRFPN_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "bccd").is_dir():
        pytest.skip("needs the public test data: set MRFPN_TEST_DATA (docs/development.md)")
    return folder


@pytest.fixture(scope="session")
def peer():
    """Runs a script of tests/peers where PyTorch, effdet and TensorFlow are installed."""
    python = ROOT / ".venv-peers" / "bin" / "python"
    if not python.exists():
        pytest.skip("needs the peers: run `make peers`")

    def run(script, *arguments, status=0):
        command = [python, "-m", f"tests.peers.{script}", *map(str, arguments)]
        env = os.environ | {"HF_HUB_ETAG_TIMEOUT": str(LONGEST_WAIT_SECONDS)}  # for timm
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr[-3000:]
        return done

    return run


@pytest.fixture(scope="session")
def hub(private_cache):
    try:
        download("timm/efficientnet_b0.ra_in1k", "config.json", "")
    except UserError as error:
        pytest.skip(str(error))


@pytest.fixture
def bucket():
    with emulated_bucket() as bucket:
        yield bucket
