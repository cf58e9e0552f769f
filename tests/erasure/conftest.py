from tests.history.conftest import simulate

__all__ = ["simulate"]
