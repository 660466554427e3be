"""Converting words to phonemes and visemes."""
