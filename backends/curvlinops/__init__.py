from gradoracle.backends.library import Library

BACKEND = Library(
    name="curvlinops",
    distribution="curvlinops-for-pytorch",
    # Its own requirements bring torchvision, which the K-FAC operators do not use.
    install=(
        "pip install --no-deps curvlinops-for-pytorch && "
        "pip install scipy tqdm einops einconv linear_operator opt_einsum"
    ),
)
