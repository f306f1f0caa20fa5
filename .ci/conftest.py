"""The checks share the test suite's harness."""

from test_agora import clean_environment, make, web

__all__ = ["clean_environment", "make", "web"]
