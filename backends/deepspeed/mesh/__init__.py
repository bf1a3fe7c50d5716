"""The engine on a mesh: its pipeline, expert, tensor and sequence parallelism."""
