"""Drawing events, ROIs and event rates."""
