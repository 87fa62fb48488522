import os
from pathlib import Path

import pytest
import torch
from helpers import ARCHITECTURES, CHATML, make_tokenizer, random_model

from common import load_chat

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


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

    def folder(name):
        if not (root / name).exists():
            random_model(*ARCHITECTURES[name]).save_pretrained(root / name)
            make_tokenizer(CHATML).save_pretrained(root / name)
        return str(root / name)

    return folder


@pytest.fixture(scope="session")
def chat(model_folder):
    return load_chat(model_folder("llama"))


@pytest.fixture(scope="session")
def webshop_data():
    folder = Path(os.environ.get("CLEANAGENT_DATA", "missing")) / "webshop"
    if not folder.is_dir():
        pytest.skip("set CLEANAGENT_DATA to a folder that holds webshop/")
    return folder
