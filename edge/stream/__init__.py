"""Word recognition on an unbounded event stream."""
