"""From a video as a user sent it to the items that the encoder takes."""
