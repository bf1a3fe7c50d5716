from gradoracle.backends.library import Library

BACKEND = Library(name="deepspeed", distribution="deepspeed", install="pip install deepspeed")
