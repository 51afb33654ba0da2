"""The commands of `tenserve`, one a module."""
