"""The routes of one engine, as an ASGI app. Each API is a folder that translates to a `Query` and from events."""
