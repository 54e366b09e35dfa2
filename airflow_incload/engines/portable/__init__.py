"""Any database that SQLAlchemy knows, through nothing but SQLAlchemy."""
