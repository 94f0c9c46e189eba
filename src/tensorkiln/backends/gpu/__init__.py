"""The back end for GPUs. Every thread of a group runs the function that a template writes."""
