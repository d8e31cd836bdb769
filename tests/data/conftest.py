import pytest

from tests import tiny
from tests.data.preparing import prepared


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture
def prepare_rows(tmp_path, tokenizer):
    """Prepare these rows as train.jsonl, with the other keywords as the `data` section."""

    def run(rows, tokenizer=tokenizer, **settings):
        return prepared(tiny.write_jsonl(tmp_path / "train.jsonl", rows), tokenizer, **settings)

    return run
