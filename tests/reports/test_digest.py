import sys
from importlib import import_module
from types import SimpleNamespace

from gradoracle.ranks import digest


def test_the_digest_follows_the_code_and_not_its_place(tmp_path, monkeypatch):
    def digest_of(folder, lazy_part):
        package = tmp_path / folder / "digested"
        package.mkdir(parents=True)
        (package / "__init__.py").write_text(
            "import pathlib; __path__[0] = pathlib.Path(__path__[0])"
        )
        (package / "never_imported.py").write_text(lazy_part)
        with monkeypatch.context() as patch:
            patch.syspath_prepend(package.parent)
            modules = {"digested": import_module("digested")}
            del sys.modules["digested"]
            only_it = SimpleNamespace(modules=modules, version="3", stdlib_module_names=())
            patch.setattr(digest, "sys", only_it)
            return digest.code_digest()

    assert digest_of("a", "x = 1") == digest_of("b", "x = 1") != digest_of("c", "x = 2")
