"""Google's Gemma families."""
