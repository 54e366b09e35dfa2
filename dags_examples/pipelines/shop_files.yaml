name: shop_files
schedule: "@hourly"
source: {path: "${DROP_FOLDER}/orders/*.csv", day_first: true}
target: {conn_id: warehouse}
tables:
  - name: orders
    primary_key: [id]
    types: {zip: text}
    max_rejects: 10
