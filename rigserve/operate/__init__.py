"""What an operator runs on a host: the doctor, the status, the logs, and the keeper behind the systemd units."""
