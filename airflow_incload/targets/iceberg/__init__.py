"""The Apache Iceberg target."""
