name: shop_takeover
schedule: "@hourly"
source: {conn_id: shop}
target: {conn_id: warehouse}
tables:
  - name: orders
    target_table: fact_orders
    replication_key: updated_at
    primary_key: [id]
