# Scrapes the containers of Docker Compose, whose DNS has one address for each that runs.
global:
  scrape_interval: 5s
  evaluation_interval: 30s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: actserve
    dns_sd_configs:
      # With the dots, a service that is not running is not looked for in the host's search domains.
      - names: [server., replica., learning-server., follower., watch.]
        type: A
        port: 9090
        refresh_interval: 5s
