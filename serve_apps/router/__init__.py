"""The router: the one way in. It checks keys, admits requests, picks their replica and relays the answer."""
