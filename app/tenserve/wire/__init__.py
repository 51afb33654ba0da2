"""Messages and their codecs, which the server, the client and the commands share."""
