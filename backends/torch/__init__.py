from gradoracle.backends.library import Library

BACKEND = Library(name="torch", distribution="torch", install="pip install torch")
