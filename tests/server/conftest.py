import openai
import pytest

from tests.support.command import serving


@pytest.fixture(scope="session")
def url(tiny, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    flags = "--served-model-name", "tiny", "--max_model_len", 300, "--num-gpu-blocks-override", 40
    with serving(log, "--model", tiny, *flags) as (url, _):
        yield url
    assert "Traceback" not in log.read_text()


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client
