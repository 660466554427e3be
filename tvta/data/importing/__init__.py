"""Creating a data set from recordings, without torch."""

from tvta.data.importing.importer import import_data
from tvta.data.importing.summary import ImportSummary

__all__ = ["ImportSummary", "import_data"]
