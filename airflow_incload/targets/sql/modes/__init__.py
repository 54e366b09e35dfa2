"""Each load mode, written once for all engines in the verbs of ``Load``."""
