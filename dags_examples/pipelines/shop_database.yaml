name: shop_database
schedule: "@hourly"
source: {conn_id: shop}
target: {conn_id: warehouse, schema: raw}
defaults:
  replication_key: updated_at
tables:
  - "*"
  - name: customers
    exclude_columns: [password]
exclude_tables: ["*_tmp"]
