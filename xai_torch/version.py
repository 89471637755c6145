"""The release, as saved files and reports name it."""

VERSION = "0.1.0"
