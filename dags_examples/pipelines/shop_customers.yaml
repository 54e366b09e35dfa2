name: shop_customers
source: {conn_id: shop}
target: {conn_id: warehouse}
mask_conn_id: mask_key
tables:
  - name: customers
    replication_key: updated_at
    exclude_columns: [password]
    mask: {email: hash, phone: redact}
    rename: {e_mail_opt_in: newsletter}
    types: {zip: text}
    naming: snake_case
    loaded_at: true
