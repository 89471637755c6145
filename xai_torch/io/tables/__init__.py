"""Table files as people save them. What could be read in two ways is refused, with the flag that settles it."""
