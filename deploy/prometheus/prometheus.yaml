global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  # The alerts select this job. Give the targets of `slotcar serve` the label component: server.
  - job_name: slotcar
    static_configs:
      - targets: ["slotcar:9090"]
        labels: {namespace: compose, release: slotcar}
