import os

import pytest

from loomtrain import console

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")  # the models are tiny
for name in ("CONF_FILE", "TRAIN_ITERS", "COMPILE"):
    os.environ.pop(name, None)
console.quiet_libraries()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["LOOMTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory, _own_cache):
    from zoo import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))
