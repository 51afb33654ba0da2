global:
  scrape_interval: 5s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: tenserve
    # The metrics need the API key, if the server has one.
    authorization:
      credentials_file: api-key
    static_configs:
      - targets: ["tenserve:8000"]
