"""Real servers for tests. Nothing here builds them: `make build` does."""

from . import jose, wire
from .cluster import Cluster, Database, load_shop
from .issuer import Issuer
from .process import ROOT, Service, binary, free_port, wait_until
from .proxy import Proxy

__all__ = [
    "ROOT",
    "Cluster",
    "Database",
    "Issuer",
    "Proxy",
    "Service",
    "binary",
    "free_port",
    "jose",
    "load_shop",
    "wait_until",
    "wire",
]
