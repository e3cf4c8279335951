"""From audio as a user sent it to the items that the encoder takes."""
