"""Several engines on Ray: Ray Serve for the server, and Ray Data for batch files."""
