"""A read-only web page that follows a run. It loads no JAX."""

from provender.dashboard.server import Server

__all__ = ["Server"]
