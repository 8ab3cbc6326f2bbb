# An example for one gateway on this machine: prometheus --config.file=prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml
  - alerts.yml

scrape_configs:
  - job_name: tailrace
    # If the gateways have an --api-key:
    # authorization:
    #   credentials_file: /etc/prometheus/tailrace-key
    static_configs:
      - targets: ["127.0.0.1:8000"]  # List every gateway. Workers are not scraped.
