"""Interpreting a table of events: its column order, its dtypes and its time unit."""
