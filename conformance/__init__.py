"""The properties, one module for each family, and the search that checks them."""
