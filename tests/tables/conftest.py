import pytest

import neuralode as node


@pytest.fixture
def read(tmp_path):
    """`read_table` on a file with the given text or bytes."""

    def read(contents, **options):
        path = tmp_path / "table"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return node.read_table(path, **options)

    return read
