"""Configuration, messages and errors that every layer shares."""
