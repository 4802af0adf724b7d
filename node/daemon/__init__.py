"""The asyncio shell round the protocol: the process, its sockets and its threads."""
