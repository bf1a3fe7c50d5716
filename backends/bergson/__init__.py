from gradoracle.backends.library import Library

# Its own requirements include torchvision, which does not import beside a CPU build of torch.
BACKEND = Library(
    name="bergson",
    distribution="bergson",
    install="pip install --no-deps bergson && pip install transformers accelerate scipy datasets "
    "peft jaxtyping natsort petname simple-parsing",
)
