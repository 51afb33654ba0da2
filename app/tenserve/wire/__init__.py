"""What travels over HTTP, and its codecs. Shared by the server, client and commands."""
