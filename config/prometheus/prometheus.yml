# Scrapes the agent on this machine, and loads its alerts. Add a target for each node.

global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: gpunode # alerts.yml knows the agents by this name
    static_configs:
      - targets: ["127.0.0.1:9477"]
    # An agent on another machine serves TLS:
    # scheme: https
    # tls_config: { ca_file: /etc/prometheus/gpunode-ca.pem }
    # With metrics.public = false it also wants the reader's token:
    # authorization: { credentials_file: /etc/prometheus/gpunode-reader.token }
