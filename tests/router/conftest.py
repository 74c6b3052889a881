from contextlib import ExitStack

import openai
import pytest

from kvbaton.models.checkpoint import Checkpoint
from tests.router.fakes import FakeNode, RouterProcess, eventually
from tests.text.tokenizer_kinds import write_checkpoint


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def encode(model):
    tokenizer = Checkpoint(str(model)).tokenizer
    return lambda text: tokenizer.encode(text).ids


@pytest.fixture(scope="module")
def shared_cluster(model):
    decoder = FakeNode(model)
    router = RouterProcess(model, "--decode", decoder.address, "--served-model-name", "tiny", "org/alias")
    try:
        yield router.wait_until_ready(), decoder
    finally:
        router.stop()
        decoder.stop()


@pytest.fixture
def router(shared_cluster):
    router, decoder = shared_cluster
    decoder.reset()
    router.complete().raise_for_status()  # The stream is in order, so an earlier test's cancels are in now.
    decoder.reset()
    yield router
    eventually(lambda: router.metric("num_requests_running") == 0)


@pytest.fixture
def decoder(shared_cluster, router):
    return shared_cluster[1]


@pytest.fixture
def client(router):
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def own():
    """Stops a test's own nodes and routers after it."""
    with ExitStack() as stack:

        def keep(process):
            stack.callback(process.stop)
            return process

        yield keep
