import os
import sys
from pathlib import Path

import pytest
import torch
from helpers import ARCHITECTURES, CHATML, make_tokenizer, random_model
from scripts import SCRIPTS

from common import load_chat

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TRITON_F32_DEFAULT"] = "ieee"  # or vLLM's float32 attention on a GPU is TF32
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
os.environ["NCCL_SOCKET_IFNAME"] = "lo"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def eager():
    """Compiling takes seconds, so only the tests of compilation do it."""
    torch.compiler.set_stance("force_eager")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A function from an architecture's name to the folder of a small random model."""
    root = tmp_path_factory.mktemp("models")

    def folder(name, **more):
        path, (model_type, options) = root / f"{name}{''.join(more)}", ARCHITECTURES[name]
        if not path.exists():
            random_model(model_type, options | more).save_pretrained(path)
            make_tokenizer(CHATML).save_pretrained(path)
        return str(path)

    return folder


@pytest.fixture(scope="session", params=SCRIPTS)
def script(request):
    return SCRIPTS[request.param]


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="session")
def chat(model_folder):
    return load_chat(model_folder("llama"))


@pytest.fixture(scope="session")
def webshop_data():
    folder = Path(os.environ.get("CLEANAGENT_DATA", "missing")) / "webshop"
    if not folder.is_dir():
        pytest.skip("set CLEANAGENT_DATA to a folder that holds webshop/")
    return folder
