"""PostgreSQL's change log, through a replication slot and ``pgoutput``."""
