"""Other families with a mixture of experts."""
