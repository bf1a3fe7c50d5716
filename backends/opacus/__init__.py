from gradoracle.backends.library import Library

BACKEND = Library(name="opacus", distribution="opacus", install="pip install opacus")
