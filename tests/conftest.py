import functools

import pytest

pytest.register_assert_rewrite("tests.support")


def pytest_collection_modifyitems(items):
    wanting = [item for item in items if item.get_closest_marker("gpu")]
    if wanting:
        import torch

        if not torch.cuda.is_available():
            for item in wanting:
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **config)`: the folder of a random checkpoint. Shared, so copy it before changing it."""
    from tests.support.checkpoints import save_tiny

    @functools.cache
    def make(family="qwen3", **config):
        return save_tiny(tmp_path_factory.mktemp(family), family, **config)

    return make


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """`pairs(kind, **shape)`: a target and its draft, of a kind from `tests.support.drafts`."""
    return functools.cache(lambda kind, **shape: kind(tmp_path_factory.mktemp("draft"), **shape))
