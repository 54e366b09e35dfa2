name: shop_nightly
description: Orders for the finance team
owner: finance
schedule: "30 2 * * *"
timezone: Europe/Paris
retries: 3
retry_delay: 10m
timeout: 2h
max_tasks: 4
source: {conn_id: shop}
target: {conn_id: warehouse}
tables:
  - name: orders
    target_table: paid_orders
    replication_key: updated_at
    where: status = 'paid'
    post_sql: ANALYZE paid_orders
