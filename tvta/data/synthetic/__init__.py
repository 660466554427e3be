"""Synthetic lips and faces, for the demo, the tests and a bundle's golden clips."""
