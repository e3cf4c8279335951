"""The ops that a model step is made of, and the devices that run them."""
