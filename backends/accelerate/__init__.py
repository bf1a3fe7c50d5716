from gradoracle.backends.library import Library

BACKEND = Library(name="accelerate", distribution="accelerate", install="pip install accelerate")
