"""Accuracy metrics, probability calibration and the rejection threshold."""
