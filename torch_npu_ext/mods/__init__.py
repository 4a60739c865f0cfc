"""Score and mask functions ("mods") as data: recording, the stored format, and analyses."""
