"""Which tensors are stored, in what layout and in whose memory, and which nodes share a kernel."""
