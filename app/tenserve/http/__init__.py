"""The HTTP server: its routes, handlers and connections."""
