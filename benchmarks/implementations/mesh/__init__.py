"""Model parallelism in one process: each rank has its own shards, and ranks move in lockstep."""
