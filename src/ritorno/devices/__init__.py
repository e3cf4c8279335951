"""The devices that run launches."""
