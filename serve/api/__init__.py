"""The routes of one engine, as an ASGI app."""
