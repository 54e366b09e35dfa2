"""What HTTP and Python sources share: records that are asked for from a cursor value on."""
