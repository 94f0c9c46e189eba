"""Stand-ins for the interfaces that people already have code for."""
