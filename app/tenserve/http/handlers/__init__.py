"""The functions behind the routes. Each decodes, calls the service, and encodes."""
