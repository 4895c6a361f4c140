import gc

import pytest


@pytest.fixture(scope="module")
def frozen_heap():
    """Else the first collection in each forked command would copy all of this process's pages."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch, frozen_heap):
    monkeypatch.chdir(tmp_path)
