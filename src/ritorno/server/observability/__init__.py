"""The server's logs and metrics."""
