"""Hosts and Ray: probing a host, joining it to a cluster, and claiming its cards."""
