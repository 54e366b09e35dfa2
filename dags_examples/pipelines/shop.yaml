name: shop
schedule: "@hourly"
source: {conn_id: shop}
target: {conn_id: warehouse}
load_method: upsert
tables:
  - name: orders
    replication_method: INCREMENTAL
    replication_key: updated_at
    replication_value: '2023-01-01 00:00:00'
    primaryKeys: [id]
    retention: {column: updated_at, keep: 365d}
    compact: {min_interval: 1 week}
  - name: countries
    replication_method: FULL_TABLE
    load_method: replace
