"""Tables that are described rather than seen: a schema, and how a site's own table meets it."""
