"""Runs compiled programs on GPUs, and on the simulator."""
