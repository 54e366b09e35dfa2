name: shop_api
schedule: "@hourly"
source:
  http:
    conn_id: shop_api
    records: data
    paging: {type: token, path: meta.next, param: after}
    rate_limit: 10
target: {conn_id: warehouse}
tables:
  - name: orders
    replication_key: updated_at
    primaryKeys: [id]
    source:
      http: {endpoint: /v1/orders, cursor_param: since, flatten: 1}
  - name: order_items
    replication_key: updated_at
    primaryKeys: [order_id, line]
    source:
      http:
        endpoint: /v1/orders/{id}/items
        parent: {endpoint: /v1/orders, cursor_param: since}
        parent_prefix: order_
