# Run it on the head: prometheus --config.file=prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: rigserve
    # Put any of the router's keys in this file, beside this one. Remove both lines if the router has no keys.
    authorization:
      credentials_file: rigserve.key
    static_configs:
      - targets: ["127.0.0.1:8000"]
