"""Optimizers over master weights, and learning-rate schedules."""
