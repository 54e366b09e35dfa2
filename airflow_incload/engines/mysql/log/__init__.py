"""The change log of MySQL and MariaDB: their binlogs, read for keys alone."""
