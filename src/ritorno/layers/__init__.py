"""Building blocks of models, written against ops."""
