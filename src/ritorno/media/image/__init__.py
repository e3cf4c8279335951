"""From an image as a user sent it to the items that the encoder takes."""
