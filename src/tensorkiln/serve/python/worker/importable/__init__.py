"""A worker puts this folder on its path, where the processes that a model spawns find it too."""
