"""Connections, access, and the reading and sending of bodies."""
