"""The layers of neural networks, spelled in the primitives once for every front end."""
