"""Model parallelism. A layout changes who holds a value, and how it rounds, but never the value."""
