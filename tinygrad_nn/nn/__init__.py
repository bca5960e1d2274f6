"""Layers, activations and losses: compositions of primitives, with no derivative of their own."""
