"""A site's end: an HTTP loop around a local executor."""
