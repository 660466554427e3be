"""Logging, atomic writes, versioned records, name validation, interrupt deferral and the import guard."""
