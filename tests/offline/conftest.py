from unittest.mock import Mock

import pytest

from remat.adapter import caches
from remat.offline import analysis


@pytest.fixture(autouse=True)
def kept_traces(tmp_path_factory, monkeypatch):
    """Give each test an empty cache of traces. Inductor's own cache stays where it is."""
    directory, usual = tmp_path_factory.mktemp("cache"), caches.cache_directory
    monkeypatch.setattr(caches, "cache_directory", lambda: usual() and directory)
    return directory


@pytest.fixture
def traces(monkeypatch):
    """Return a mock that counts how often an analysis traces its model."""
    monkeypatch.setattr(analysis, "traced", counted := Mock(wraps=analysis.traced))
    return counted
