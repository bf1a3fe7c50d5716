from gradoracle.backends.library import Library

BACKEND = Library(
    name="transformers", distribution="transformers", install="pip install transformers accelerate"
)
