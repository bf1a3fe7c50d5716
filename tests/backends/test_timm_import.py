"""timm's files are imported the usual way where that works, and otherwise with a stated patch."""

import sys

import pytest

from gradoracle.backends.timm.importing import patches, timm_module


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Writes a small package named timm, whose `__init__.py` holds the given line."""
    for name in [each for each in sys.modules if each.partition(".")[0] == "timm"]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(tmp_path)

    def write(line):
        for folder in ("timm", "timm/optim", "timm/utils"):
            (tmp_path / folder).mkdir()
            (tmp_path / folder / "__init__.py").write_text(line)
        (tmp_path / "timm/utils/agc.py").write_text("FACTOR = 2")
        (tmp_path / "timm/utils/clip_grad.py").write_text("from timm.utils.agc import FACTOR")

    patches.cache_clear()
    yield write
    patches.cache_clear()
    for name in [each for each in sys.modules if each.partition(".")[0] == "timm"]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("line", "patched"),
    [
        ("", False),
        ("import torchvision_that_is_absent", True),
        ("raise RuntimeError('operator torchvision::nms does not exist')", True),
    ],
)
def test_a_file_is_imported_and_no_empty_package_stays(package, line, patched):
    package(line)
    assert timm_module("utils.clip_grad").FACTOR == 2
    assert (bool(patches()), "timm" in sys.modules) == (patched, not patched)


def test_another_failure_is_not_patched_over(package):
    package("import an_absent_package")
    with pytest.raises(ImportError, match="an_absent_package"):
        timm_module("utils.agc")
