"""The simple auth manager, with rights that differ by DAG."""

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager

DENIED = {"outsider": ("shop_refunds", "orders_backfill")}


class PerDagAuthManager(SimpleAuthManager):
    def is_authorized_dag(self, *, method, user, access_entity=None, details=None):
        if details and details.id in DENIED.get(user.get_name(), ()):
            return False
        return super().is_authorized_dag(method=method, user=user, access_entity=access_entity, details=details)
