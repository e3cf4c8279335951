"""The measurements behind `ritorno bench`."""
