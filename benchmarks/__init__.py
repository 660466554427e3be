"""Measurements. Run each as `python -m benchmarks.NAME` from the repository's root."""

import os

os.environ["NNCF_CI"] = os.environ["CI"] = "true"  # NNCF's and OpenVINO's switches for sending no telemetry
