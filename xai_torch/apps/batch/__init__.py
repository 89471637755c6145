"""Every row of a file through a bundle."""
