"""Estimators for raw tables: an ensemble of networks, each with its own encoding and validation fold."""
