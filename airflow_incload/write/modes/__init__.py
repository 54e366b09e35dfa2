"""Each load mode makes a plan of staged rows. It is written once for all engines, and writes nothing."""
