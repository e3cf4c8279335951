"""What a step is made of: buffers, launches of ops, and the passes that fuse them."""
