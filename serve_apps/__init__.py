"""The Ray Serve application: an engine deployment behind a router."""
