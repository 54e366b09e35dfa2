name: shop_changes
schedule: "*/15 * * * *"
source: {conn_id: shop}
target: {conn_id: warehouse, schema: raw}
defaults:
  replication_method: LOG_BASED
tables:
  - "*"
