"""Data sets: listing, splitting, importing and synthesizing clips."""
