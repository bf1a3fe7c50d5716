"""A missing companion package is no fault of the library."""

import sys

import pytest

from gradoracle.backends import Context
from gradoracle.errors import Unsupported


def test_the_deepspeed_plugin_is_unsupported_without_transformers(monkeypatch):
    loader = pytest.importorskip("gradoracle.backends.accelerate.loader")
    pytest.importorskip("deepspeed")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(Unsupported, match="pip install transformers"):
        loader.require_deepspeed(Context())
