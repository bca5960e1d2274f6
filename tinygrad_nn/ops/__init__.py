"""The primitives, each beside its vector-Jacobian products."""
