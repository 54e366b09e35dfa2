"""What differs between databases. Sources and targets share these, and name no engine themselves."""
