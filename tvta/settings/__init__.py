"""The validated sections of a configuration. No module here imports torch."""
