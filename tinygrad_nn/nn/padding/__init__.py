"""Batches of padded sequences: masks, and the propagation of lengths through a `Sequential`."""
