"""The ways into the graph."""
