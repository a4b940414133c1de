"""The coordinator's end: the ASGI app, the session that the engine drives, and what they share."""
