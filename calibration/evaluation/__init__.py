"""Scoring runs and bundles on a data set, and comparing them."""
