"""What HTTP and Python sources share: they fetch the records whose cursor is at or above a given value."""
