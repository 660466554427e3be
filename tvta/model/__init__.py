"""The TVTA network. Sequences are time-major throughout: [T, batch, channels]."""
