"""The mathematics: pure NumPy float64 functions, one module for each family."""
