"""Clients for tensors, texts, images and records: one that blocks, and one for asyncio."""

from tenserve.client.asynchronous import AsyncClient
from tenserve.client.blocking import Client

__all__ = ["AsyncClient", "Client"]
